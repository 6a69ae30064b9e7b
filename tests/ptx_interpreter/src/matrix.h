// Where the operands of an MMA lie, in shared memory and in registers.
#pragma once

#include <vector>

#include "memory.h"
#include "product.h"

namespace ptx {

// An operand of `rows` x depth_of(type) elements, as a descriptor lays it out.
class SharedMatrix {
 public:
  static SharedMatrix for_wgmma(uint64_t descriptor, ElementType type, int rows, bool is_k_major);
  static SharedMatrix for_tcgen05(uint64_t descriptor, ElementType type, int rows, bool is_k_major);

  void record_read(Cta& cta, Recorder& recorder) const;
  Panel load(Cta& cta) const;

  bool operator==(const SharedMatrix&) const = default;

 private:
  SharedMatrix(uint64_t descriptor, uint32_t swizzle_bytes, ElementType type, int rows,
               bool is_k_major);

  uint32_t address_of(int r, int k) const;
  template <class Visit>
  void for_each_chunk(Cta& cta, Visit visit) const;

  uint32_t start_;
  uint32_t leading_offset_;
  uint32_t stride_offset_;
  uint32_t swizzle_bytes_;
  ElementType type_;
  int rows_;
  bool is_k_major_;
};

// How mma.sync and wgmma spread a warp's 16 rows over its registers.
struct Element {
  int row, column;
};

constexpr Element accumulator_element(int lane, int reg) {
  return {lane / 4 + 8 * (reg / 2 % 2), 8 * (reg / 4) + 2 * (lane % 4) + reg % 2};
}

// A panel of 16 rows from the four registers of an A fragment.
Panel load_a_fragment(const Warp& warp, const std::vector<Reg>& regs, ElementType type);
// Adds the product of `a`'s 16 rows and `b` to the accumulator registers.
void accumulate_fragment(Warp& warp, const std::vector<Reg>& accumulator, const float* a,
                         int a_pitch, const Panel& b, Arithmetic arithmetic);

}  // namespace ptx
