// The registers that a warp's wgmma or tcgen05.ld operations are still using.
#pragma once

#include <vector>

#include "async_queue.h"

namespace ptx {

class Launch;

// PTX registers are virtual, and nvcc copies ones that are in flight, for ptxas to merge again.
// So a plain mov is no use of a register: it hands the register's state on to its destination.
class RegisterWatch {
 public:
  RegisterWatch(Launch& launch, AsyncQueue& queue);

  bool is_active() const { return is_wgmma_ || retired_ < issued_; }
  uint32_t issued() const { return issued_; }

  // Queues an operation behind the warp's earlier ones.
  void issue(AsyncOperation operation, const std::vector<Reg>& results,
             const std::vector<Reg>& sources);
  // Goes before a wgmma's issue. Only wgmmas of one shape share an accumulator without a fence.
  void accumulate_as(int shape, const std::vector<Reg>& accumulator);
  // The warp has waited for its first `count` operations.
  void retire(uint32_t count);
  void fence() { ++fences_; }
  void before(const Instruction& instruction);

 private:
  struct State {
    uint32_t result_of = 0;  // operations count from 1
    uint32_t source_of = 0;
    uint32_t fences_at_last_use = 0;
    uint32_t fences_at_last_wgmma = 0;
    int shape = 0;  // of the last wgmma that accumulated here
  };

  void complete_up_to(uint32_t count);
  void check_fenced(const std::vector<Reg>& regs) const;

  Launch& launch_;
  AsyncQueue& queue_;
  const bool is_wgmma_;
  std::vector<State> states_;
  std::vector<AsyncHandle> in_flight_;  // operations retired_ + 1 to issued_
  uint32_t issued_ = 0;
  uint32_t retired_ = 0;
  uint32_t fences_ = 0;
};

}  // namespace ptx
