// Turns a scalar lambda into a loop over 32 lanes that the compiler can vectorise. The lambda's
// signature gives the types of the operands.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "decoder.h"

namespace ptx {
namespace detail {

template <class T>
using Stored = std::conditional_t<(sizeof(T) < 4), uint32_t, T>;

template <class T>
Stored<T> store(T value) {
  if constexpr (sizeof(T) == 2) return static_cast<uint16_t>(value);
  return value;
}

template <class T>
constexpr Type type_of(int count) {
  if (std::is_same_v<T, bool>) return kPred;
  return {std::is_floating_point_v<T> ? Type::kFloat : Type::kBits, 8 * sizeof(T), count};
}

template <class Function, int kPacked, class Signature = decltype(&Function::operator())>
struct Lanewise;

template <class Function, int kPacked, class Result, class... Arguments>
struct Lanewise<Function, kPacked, Result (Function::*)(Arguments...) const> {
  static constexpr int kCount = kLanes * kPacked;
  static constexpr Type kTypes[] = {type_of<Result>(kPacked), type_of<Arguments>(kPacked)...};

  template <size_t... kIndex>
  static void compute(Stored<Result>* __restrict results, const uint32_t* file, const Rows& rows,
                      std::index_sequence<kIndex...>) {
    const uint32_t* const sources[] = {file + size_t{rows[kIndex + 1]} * kLanes...};
    for (int i = 0; i < kCount; ++i) {
      results[i] = store<Result>(Function{}(static_cast<Arguments>(
          reinterpret_cast<const Stored<Arguments>*>(sources[kIndex])[i])...));
    }
  }

  static void run(uint32_t* file, const Rows& rows, Mask active) {
    alignas(64) Stored<Result> results[kCount];
    compute(results, file, rows, std::index_sequence_for<Arguments...>{});
    auto* destination = reinterpret_cast<Stored<Result>*>(file + size_t{rows[0]} * kLanes);
    if (active == kAllLanes) {
      std::memcpy(destination, results, sizeof(results));
      return;
    }
    for_each_lane(active, [&](int lane) {
      std::memcpy(destination + lane * kPacked, results + lane * kPacked, sizeof(results) / kLanes);
    });
  }
};

// Takes the operands that the statement still has; `extra` stands for the lambda's last arguments.
Instruction& emit_lanewise(Decoder& decoder, LanewiseFunction function, const Type* types,
                           size_t type_count, const std::vector<Reg>& extra);

}  // namespace detail

template <int kPacked = 1, class Function>
LanewiseFunction lanewise(Function) {
  return detail::Lanewise<Function, kPacked>::run;
}

// Decodes "op d, a, b, ..." as d = function(a, b, ..., extra...). With kPacked = 2 each register
// holds two values.
template <int kPacked = 1, class Function>
Instruction& emit_lanewise(Decoder& decoder, Function, const std::vector<Reg>& extra = {}) {
  using Loop = detail::Lanewise<Function, kPacked>;
  return detail::emit_lanewise(decoder, Loop::run, Loop::kTypes, std::size(Loop::kTypes), extra);
}

// Calls visit(T{}) with the unsigned C++ type as wide as `type`.
template <class Visit>
void with_unsigned(Type type, Visit visit) {
  if (type.total_bits() == 16) return visit(uint16_t{});
  if (type.total_bits() == 32) return visit(uint32_t{});
  if (type.total_bits() == 64) return visit(uint64_t{});
  fail("unsupported", "this type");
}

// The same, with a signed C++ type for a signed `type`.
template <class Visit>
void with_integer(Type type, Visit visit) {
  if (type.is_float() || type.is_fp8()) fail("unsupported", "this type");
  if (type.kind != Type::kSigned) return with_unsigned(type, visit);
  with_unsigned(type, [&]<class T>(T) { visit(std::make_signed_t<T>{}); });
}

}  // namespace ptx
