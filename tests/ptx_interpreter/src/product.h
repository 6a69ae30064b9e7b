// The arithmetic of the tensor cores: the product that every MMA instruction comes down to.
#pragma once

#include <cstdint>
#include <vector>

namespace ptx {

enum class ElementType { kF16, kBf16, kE4m3, kE5m2, kS8, kU8 };

constexpr int bytes_of(ElementType type) {
  return type == ElementType::kF16 || type == ElementType::kBf16 ? 2 : 1;
}

// One instruction reads this much of each row of A and B, whatever their type.
inline constexpr int kMmaDepthBytes = 32;
constexpr int depth_of(ElementType type) { return kMmaDepthBytes / bytes_of(type); }

// Element (r, k) is at [k * rows + r], where r runs along M for A and along N for B. A float holds
// every element of every type exactly.
using Panel = std::vector<float>;

// From 32-bit words of elements, the first element lowest. Word j of row r is at [j * rows + r].
Panel unpack_panel(const uint32_t* words, int rows, ElementType type);

enum class Accumulation {
  kFloat,
  kHopperFp8,  // truncates to 13 fractional bits
  kWrappingInteger,
  kSaturatingInteger,
};

struct Arithmetic {
  ElementType a;
  ElementType b;
  Accumulation accumulation = Accumulation::kFloat;
};

inline constexpr int kRows = 16;  // that are computed together

// d[n * d_pitch + m] += sum over k of a[k * a_pitch + m] * b(n, k), for m < rows. `rows` is a
// multiple of kRows. `d` holds the bits of floats or integers.
void multiply_add(uint32_t* d, int d_pitch, const float* a, int a_pitch, int rows, const Panel& b,
                  Arithmetic arithmetic);

}  // namespace ptx
