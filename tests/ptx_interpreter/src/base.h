// Lane masks, and the exception that carries a finding out of a launch.
#pragma once

#include <bit>
#include <cstdint>
#include <ostream>
#include <sstream>
#include <string>

namespace ptx {

inline constexpr int kLanes = 32;
using Mask = uint32_t;  // bit i stands for lane i
inline constexpr Mask kAllLanes = ~Mask{0};

constexpr Mask lane_bit(int lane) { return Mask{1} << lane; }
constexpr int first_lane(Mask lanes) { return std::countr_zero(lanes); }

template <class Visit>
void for_each_lane(Mask lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(first_lane(lanes));
}

constexpr uint64_t low_bits(uint64_t value, int count) {
  return count >= 64 ? value : value & ((uint64_t{1} << count) - 1);
}

constexpr int64_t sign_extend(uint64_t value, int bits) {
  return static_cast<int64_t>(value << (64 - bits)) >> (64 - bits);
}

constexpr uint32_t bit_field(uint64_t value, int first, int count) {
  return static_cast<uint32_t>(low_bits(value >> first, count));
}

constexpr uint32_t round_up(uint32_t value, uint32_t step) {
  return (value + step - 1) / step * step;
}

// From 0 up to 1. The standard library's distributions differ between its versions.
template <class Generator>
double draw_fraction(Generator& random) {
  return static_cast<double>(random() >> 11) * 0x1p-53;
}

struct Hex {
  uint64_t value;
};

inline std::ostream& operator<<(std::ostream& out, Hex hex) {
  return out << "0x" << std::hex << hex.value << std::dec;
}

template <class... Parts>
[[gnu::cold]] std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// The first finding ends the launch. ../README.md lists the rules.
struct Finding {
  std::string rule;
  std::string message;
  int line = 0;  // of the PTX; 0 until a caller that knows it adds it
};

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const char* rule, const Parts&... parts) {
  throw Finding{rule, cat(parts...)};
}

}  // namespace ptx
