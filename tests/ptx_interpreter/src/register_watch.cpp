#include "register_watch.h"

#include "launch.h"

namespace ptx {

RegisterWatch::RegisterWatch(Launch& launch, AsyncQueue& queue)
    : launch_(launch), queue_(queue), is_wgmma_(launch.kernel.uses_wgmma) {
  if (is_wgmma_) states_.resize(launch.kernel.row_count);
}

void RegisterWatch::check_fenced(const std::vector<Reg>& regs) const {
  for (const Reg reg : regs) {
    if (states_[reg.row].fences_at_last_use == fences_ &&
        launch_.contracts.enforces("wgmma-fence")) {
      fail("wgmma-fence", "no wgmma.fence since one of its registers was last used");
    }
  }
}

void RegisterWatch::accumulate_as(int shape, const std::vector<Reg>& accumulator) {
  for (const Reg reg : accumulator) {
    State& state = states_[reg.row];
    if (state.shape != 0 && state.shape != shape && state.fences_at_last_wgmma == fences_ &&
        launch_.contracts.enforces("wgmma-shape-fence")) {
      fail("wgmma-shape-fence",
           "no wgmma.fence since a wgmma of another shape used its accumulator");
    }
    state.shape = shape;
    state.fences_at_last_wgmma = fences_;
  }
}

void RegisterWatch::issue(AsyncOperation operation, const std::vector<Reg>& results,
                          const std::vector<Reg>& sources) {
  states_.resize(launch_.kernel.row_count);
  if (is_wgmma_) {
    check_fenced(results);
    check_fenced(sources);
  }
  ++issued_;
  for (const Reg reg : sources) {
    if (states_[reg.row].result_of > retired_) {
      fail("wgmma-register", "A is the accumulator of a wgmma that has not been waited for");
    }
    states_[reg.row].source_of = issued_;
  }
  for (const Reg reg : results) states_[reg.row].result_of = issued_;
  if (!in_flight_.empty()) operation.predecessor = in_flight_.back();
  in_flight_.push_back(queue_.issue(std::move(operation)));
}

void RegisterWatch::complete_up_to(uint32_t count) {
  if (count > retired_) queue_.complete(in_flight_[count - retired_ - 1]);
}

void RegisterWatch::retire(uint32_t count) {
  if (count <= retired_) return;
  complete_up_to(count);
  in_flight_.erase(in_flight_.begin(), in_flight_.begin() + (count - retired_));
  retired_ = count;
}

void RegisterWatch::before(const Instruction& instruction) {
  if (instruction.is_wgmma) return;
  // The hardware interlocks the results of tcgen05.ld, and not the registers of a wgmma.
  const bool is_use = is_wgmma_ && !instruction.is_move;
  const auto touch = [&](State& state, bool is_write) {
    if (is_use) {
      if (state.result_of > retired_ || (is_write && state.source_of > retired_)) {
        fail("wgmma-register", is_write ? "it writes" : "it reads",
             " a register of a wgmma that has not been waited for");
      }
      state.fences_at_last_use = fences_;
    }
    complete_up_to(state.result_of);
  };
  for (const uint32_t row : instruction.reads) touch(states_[row], false);
  for (const uint32_t row : instruction.writes) touch(states_[row], true);
  if (instruction.is_move) states_[instruction.rows[0]] = states_[instruction.rows[1]];
}

}  // namespace ptx
