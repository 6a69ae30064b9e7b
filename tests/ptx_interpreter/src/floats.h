// The GPU's floating-point conventions, written without branches so that loops vectorise.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace ptx {

inline uint32_t to_bits(float value) { return std::bit_cast<uint32_t>(value); }
inline float to_float(uint32_t bits) { return std::bit_cast<float>(bits); }

// Arithmetic gives this one NaN. It matters where a kernel does integer arithmetic on the bits.
inline constexpr uint32_t kCanonicalNan = 0x7FFFFFFF;
inline float canonical(float value) { return value != value ? to_float(kCanonicalNan) : value; }

inline float flush_subnormal(float value) {
  return (to_bits(value) & 0x7F800000) == 0 ? to_float(to_bits(value) & 0x80000000) : value;
}

// min and max ignore a NaN, and order -0 before +0.
inline float float_max(float a, float b) {
  const float larger = a == b ? to_float(to_bits(a) & to_bits(b)) : (a > b ? a : b);
  return canonical(b != b ? a : larger);
}

inline float float_min(float a, float b) { return canonical(-float_max(-a, -b)); }

inline float from_bf16(uint32_t bits) { return to_float(bits << 16); }

inline uint32_t to_bf16(float value) {
  const uint32_t bits = to_bits(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

inline float from_f16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  const uint32_t subnormal = to_bits(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const uint32_t rebias = magnitude >= 0x7C00 ? (255 - 31) << 23 : (127 - 15) << 23;
  const uint32_t result = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
  return to_float(result | (bits & 0x8000) << 16);
}

inline uint32_t to_f16(float value) {
  const float magnitude = std::fabs(value);
  const uint32_t bits = to_bits(magnitude);
  // Floats in [0.5, 1) are as far apart as subnormal halves, so the addition does the rounding.
  const uint32_t subnormal = to_bits(magnitude + 0.5F) - to_bits(0.5F);
  const uint32_t normal = (bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
  const uint32_t finite = magnitude < 0x1p-14F ? subnormal : normal;
  const uint32_t result = magnitude >= 65520.0F ? 0x7C00 : finite;
  return value != value ? 0x7FFF : result | ((to_bits(value) >> 16) & 0x8000);
}

inline float from_half(uint32_t bits, bool is_bf16) {
  return is_bf16 ? from_bf16(bits) : from_f16(bits);
}

inline uint32_t to_half(float value, bool is_bf16) {
  return is_bf16 ? to_bf16(value) : to_f16(value);
}

// E5M2 is the high byte of an f16. E4M3 has no infinity, and one NaN of each sign.
inline float from_e5m2(uint32_t bits) { return from_f16(bits << 8); }

inline float from_e4m3(uint32_t bits) {
  const float value = from_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256.0F;
  return (bits & 0x7F) == 0x7F ? to_float(kCanonicalNan) : value;
}

// Rounds to nearest even, and gives the largest finite number for all that is larger.
template <int kFractionBits, int kBias, int kLargest>
uint32_t to_finite_fp8(float value) {
  constexpr int kDropped = 23 - kFractionBits;
  const float magnitude = std::fabs(value) < kLargest ? std::fabs(value) : kLargest;
  const uint32_t bits = to_bits(magnitude);
  // Floats from this one up are as far apart as the subnormals, so the addition does the rounding.
  const float spacer = to_float((127 + 1 - kBias + kDropped) << 23);
  const uint32_t subnormal = to_bits(magnitude + spacer) - to_bits(spacer);
  const uint32_t below_half = (1U << (kDropped - 1)) - 1;
  const uint32_t normal =
      (bits - ((127 - kBias) << 23) + below_half + ((bits >> kDropped) & 1)) >> kDropped;
  const uint32_t result = bits < (127 + 1 - kBias) << 23 ? subnormal : normal;
  return value != value ? 0x7F : result | ((to_bits(value) >> 24) & 0x80);
}

inline uint32_t to_e4m3(float value) { return to_finite_fp8<3, 7, 448>(value); }
inline uint32_t to_e5m2(float value) { return to_finite_fp8<2, 15, 57344>(value); }

}  // namespace ptx
