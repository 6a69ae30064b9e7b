#include "product.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "floats.h"

namespace ptx {
namespace {

template <int kBits, class Convert>
Panel unpack(const uint32_t* words, int rows, Convert convert) {
  constexpr int kPerWord = 32 / kBits;
  constexpr int kDepth = 8 * kMmaDepthBytes / kBits;
  Panel panel(rows * kDepth);
  for (int k = 0; k < kDepth; ++k) {
    const uint32_t* column = words + k / kPerWord * rows;
    for (int r = 0; r < rows; ++r) {
      panel[k * rows + r] = convert(column[r] >> kBits * (k % kPerWord) & ((1U << kBits) - 1));
    }
  }
  return panel;
}

// Sums the products as floats, and sets each d to kAdd(d, sum). For 8-bit integers the sum is
// exact, since 32 * 255 * 255 is below 2^24.
template <int kDepth, uint32_t (*kAdd)(uint32_t, float)>
void add_sums(uint32_t* d, int d_pitch, const float* a, int a_pitch, int rows, const Panel& b) {
  constexpr int kColumnsAtOnce = 4;
  const int columns = b.size() / kDepth;
  for (int m = 0; m < rows; m += kRows) {
    for (int n = 0; n < columns; n += kColumnsAtOnce) {
      float sums[kColumnsAtOnce][kRows] = {};
      for (int k = 0; k < kDepth; ++k) {
        const float* from_a = a + k * a_pitch + m;
#pragma GCC unroll 4
        for (int i = 0; i < kColumnsAtOnce; ++i) {
          const float from_b = b[k * columns + n + i];
#pragma omp simd
          for (int j = 0; j < kRows; ++j) sums[i][j] += from_a[j] * from_b;
        }
      }
      for (int i = 0; i < kColumnsAtOnce; ++i) {
        uint32_t* totals = d + (n + i) * d_pitch + m;
#pragma omp simd
        for (int j = 0; j < kRows; ++j) totals[j] = kAdd(totals[j], sums[i][j]);
      }
    }
  }
}

uint32_t add_float(uint32_t total, float sum) { return to_bits(canonical(to_float(total) + sum)); }

uint32_t add_wrapping(uint32_t total, float sum) { return total + static_cast<int32_t>(sum); }

uint32_t add_saturating(uint32_t total, float sum) {
  using Limits = std::numeric_limits<int32_t>;
  const int64_t exact = int64_t{static_cast<int32_t>(total)} + static_cast<int32_t>(sum);
  return std::clamp<int64_t>(exact, Limits::min(), Limits::max());
}

// Hopper's FP8 wgmma adds its 32 products and the accumulator in one step, in fixed point:
//  1. A product's exponent is the sum of its factors', so its significand may reach 4.
//  2. Each term is cut, towards zero, to 13 bits below the largest exponent. A zero has none.
//  3. The terms are added exactly, and the sum is cut to 13 bits below its own leading bit.
// The ISA specifies none of this. ../README.md gives the grounds.
namespace hopper_fp8 {

constexpr int kDepth = kMmaDepthBytes;
constexpr int kFractionBits = 13;
constexpr uint32_t kKeptBits = ~0U << (23 - kFractionBits);

// Stand-ins, far enough from all true exponents to be recognised after an addition.
constexpr int16_t kExponentOfZero = -1000;
constexpr int16_t kExponentOfNonFinite = 4000;
constexpr int kExponentLimit = 500;

int16_t exponent_of(float value, int of_subnormals) {
  const int exponent = static_cast<int>(to_bits(value) >> 23 & 0xFF) - 127;
  const int finite = value == 0 ? kExponentOfZero : std::max(exponent, of_subnormals);
  return exponent == 128 ? kExponentOfNonFinite : finite;
}

int subnormal_exponent(ElementType type) { return type == ElementType::kE4m3 ? -6 : -14; }

float power_of_two(int exponent) { return to_float((exponent + 127) << 23); }

struct Vector {  // of A's rows or B's columns: step k starts at [k * pitch]
  const float* values;
  int pitch;
  const int16_t* exponents;
  int exponent_pitch;
};

// For kRows rows of A and one column of B.
void add_column(uint32_t* d, const Vector& a, const Vector& b) {
  int16_t top[kRows];  // the largest exponent among the products
  std::fill_n(top, kRows, kExponentOfZero);
  for (int k = 0; k < kDepth; ++k) {
    const int16_t* from_a = a.exponents + k * a.exponent_pitch;
    const int16_t from_b = b.exponents[k * b.exponent_pitch];
#pragma omp simd
    for (int m = 0; m < kRows; ++m) top[m] = std::max<int16_t>(from_a[m] + from_b, +top[m]);
  }

  float scale[kRows];  // makes the last kept bit worth 1
  float unit[kRows];
  int32_t sum[kRows];
  int largest = 0;
#pragma omp simd reduction(max : largest)
  for (int m = 0; m < kRows; ++m) {
    const int exponent = std::max<int>(+top[m], exponent_of(to_float(d[m]), -126));
    largest = std::max(largest, exponent);
    const int in_range = std::min(std::max(exponent, -100), 127);
    scale[m] = power_of_two(kFractionBits - in_range);
    unit[m] = power_of_two(in_range - kFractionBits);
    sum[m] = static_cast<int32_t>(to_float(d[m]) * scale[m]);
  }
  for (int k = 0; k < kDepth; ++k) {
    const float* from_a = a.values + k * a.pitch;
    const float from_b = b.values[k * b.pitch];
#pragma omp simd
    for (int m = 0; m < kRows; ++m) {
      sum[m] += static_cast<int32_t>(from_a[m] * from_b * scale[m]);
    }
  }

  uint32_t result[kRows];
#pragma omp simd
  for (int m = 0; m < kRows; ++m) {
    // An accumulator that is alone may be too small to be scaled.
    const float alone = to_float(d[m] & kKeptBits) + 0.0F;
    const float total = top[m] < -kExponentLimit ? alone : static_cast<float>(sum[m]) * unit[m];
    result[m] = to_bits(total) & kKeptBits;
  }
  // Infinities and NaNs follow the usual rules.
  for (int m = 0; largest > kExponentLimit && m < kRows; ++m) {
    float total = to_float(d[m]);
    for (int k = 0; k < kDepth; ++k) total += a.values[k * a.pitch + m] * b.values[k * b.pitch];
    if (!std::isfinite(total)) result[m] = to_bits(canonical(total));
  }
  std::memcpy(d, result, sizeof(result));
}

void multiply_add(uint32_t* d, int d_pitch, const float* a, int a_pitch, int rows, const Panel& b,
                  Arithmetic types) {
  const int columns = b.size() / kDepth;
  std::vector<int16_t> b_exponents(b.size());
  const int a_least = subnormal_exponent(types.a);
  const int b_least = subnormal_exponent(types.b);
  for (size_t i = 0; i < b.size(); ++i) b_exponents[i] = exponent_of(b[i], b_least);
  for (int m = 0; m < rows; m += kRows) {
    int16_t a_exponents[kDepth * kRows];
    for (int k = 0; k < kDepth; ++k) {
      for (int i = 0; i < kRows; ++i) {
        a_exponents[k * kRows + i] = exponent_of(a[k * a_pitch + m + i], a_least);
      }
    }
    for (int n = 0; n < columns; ++n) {
      add_column(d + n * d_pitch + m, {a + m, a_pitch, a_exponents, kRows},
                 {&b[n], columns, &b_exponents[n], columns});
    }
  }
}

}  // namespace hopper_fp8
}  // namespace

Panel unpack_panel(const uint32_t* words, int rows, ElementType type) {
  switch (type) {
    case ElementType::kF16:
      return unpack<16>(words, rows, [](uint32_t bits) { return from_f16(bits); });
    case ElementType::kBf16:
      return unpack<16>(words, rows, [](uint32_t bits) { return from_bf16(bits); });
    case ElementType::kE4m3:
      return unpack<8>(words, rows, [](uint32_t bits) { return from_e4m3(bits); });
    case ElementType::kE5m2:
      return unpack<8>(words, rows, [](uint32_t bits) { return from_e5m2(bits); });
    case ElementType::kS8:
      return unpack<8>(words, rows, [](uint32_t bits) { return static_cast<int8_t>(bits); });
    case ElementType::kU8:
      break;
  }
  return unpack<8>(words, rows, [](uint32_t bits) { return static_cast<int32_t>(bits); });
}

void multiply_add(uint32_t* d, int d_pitch, const float* a, int a_pitch, int rows, const Panel& b,
                  Arithmetic arithmetic) {
  switch (arithmetic.accumulation) {
    case Accumulation::kFloat:
      return bytes_of(arithmetic.a) == 2 ? add_sums<16, add_float>(d, d_pitch, a, a_pitch, rows, b)
                                         : add_sums<32, add_float>(d, d_pitch, a, a_pitch, rows, b);
    case Accumulation::kHopperFp8:
      return hopper_fp8::multiply_add(d, d_pitch, a, a_pitch, rows, b, arithmetic);
    case Accumulation::kWrappingInteger:
      return add_sums<32, add_wrapping>(d, d_pitch, a, a_pitch, rows, b);
    case Accumulation::kSaturatingInteger:
      return add_sums<32, add_saturating>(d, d_pitch, a, a_pitch, rows, b);
  }
}

}  // namespace ptx
