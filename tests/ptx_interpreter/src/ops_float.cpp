// Floating-point arithmetic. The .approx forms are computed to within an ulp or two, which is as
// close as the hardware promises but not bit for bit the same.
#include <algorithm>
#include <cfenv>

#include "floats.h"
#include "lanewise.h"
#include "warp.h"

namespace ptx {
namespace {

// Runs the instruction just emitted in the host's matching rounding mode.
void apply_rounding(Decoder& decoder, const std::string& rounding) {
  if (rounding != "rz" && rounding != "rm" && rounding != "rp") return;
  const int mode = rounding == "rz" ? FE_TOWARDZERO : rounding == "rm" ? FE_DOWNWARD : FE_UPWARD;
  Instruction& instruction = decoder.kernel().code.back();
  instruction.run = [mode, function = std::exchange(instruction.lanewise, nullptr),
                     rows = instruction.rows](Warp& warp, Mask active) {
    std::fesetround(mode);
    function(warp.file(), rows, active);
    std::fesetround(FE_TONEAREST);
  };
}

inline uint64_t pack(float low, float high) { return uint64_t{to_bits(high)} << 32 | to_bits(low); }

LanewiseFunction widening(Type type) {
  if (type.kind == Type::kBfloat) {
    return lanewise([](uint32_t pair) { return pack(from_bf16(pair), from_bf16(pair >> 16)); });
  }
  return lanewise([](uint32_t pair) { return pack(from_f16(pair), from_f16(pair >> 16)); });
}

LanewiseFunction narrowing(Type type) {
  if (type.kind == Type::kBfloat) {
    return lanewise([](uint64_t pair, uint32_t mask) {
      return (to_bf16(to_float(pair >> 32)) << 16 | to_bf16(to_float(pair))) & mask;
    });
  }
  return lanewise([](uint64_t pair, uint32_t mask) {
    return (to_f16(to_float(pair >> 32)) << 16 | to_f16(to_float(pair))) & mask;
  });
}

// Halves are computed as pairs of floats and rounded again. A single half is a pair's low one.
void emit_half(Decoder& decoder, Type type, size_t arity, LanewiseFunction on_pairs) {
  const Reg result = decoder.destination(type);
  std::vector<Reg> wide = {decoder.symbols().temporary(64)};
  while (wide.size() <= arity) {
    wide.push_back(decoder.symbols().temporary(64));
    const Reg source = decoder.source(type);
    if (source.bits == 64 || result.bits == 64) fail("unsupported", "a 64-bit register of halves");
    decoder.emit(widening(type), {wide.back(), source});
  }
  decoder.emit(on_pairs, wide);
  const Reg mask = decoder.symbols().constant(low_bits(~0U, type.total_bits()), 32);
  decoder.emit(narrowing(type), {result, wide[0], mask});
}

template <class Function, class... Floats>
void emit_with_arity(Decoder& decoder, Type type) {
  const auto plain = [](Floats... values) { return canonical(Function{}(values...)); };
  const auto flushing = [](Floats... values) {
    return flush_subnormal(canonical(Function{}(flush_subnormal(values)...)));
  };
  // bf16 has the subnormals of a float, and f16 has its own, whose flushing is not modelled.
  const bool is_f16 = type.kind == Type::kFloat && type.bits == 16;
  const bool ftz = !is_f16 && decoder.take("ftz");
  if (type.bits == 16) {
    emit_half(decoder, type, sizeof...(Floats), ftz ? lanewise<2>(flushing) : lanewise<2>(plain));
  } else if (type.count == 2) {
    ftz ? emit_lanewise<2>(decoder, flushing) : emit_lanewise<2>(decoder, plain);
  } else {
    ftz ? emit_lanewise(decoder, flushing) : emit_lanewise(decoder, plain);
  }
}

template <class Function>
void emit_float(Decoder& decoder, Type type, Function) {
  if (!type.is_float() || type.bits == 64) fail("unsupported", "this type");
  if constexpr (std::is_invocable_v<Function, float>) {
    emit_with_arity<Function, float>(decoder, type);
  } else if constexpr (std::is_invocable_v<Function, float, float>) {
    emit_with_arity<Function, float, float>(decoder, type);
  } else {
    emit_with_arity<Function, float, float, float>(decoder, type);
  }
}

// An fma of halves that rounds to the odd neighbour, so that rounding it again to a half gives
// what one rounding of the exact value gives.
inline float fma_to_odd(float a, float b, float c) {
  const float nearest = std::fma(a, b, c);
  const double product = double{a} * b;
  const double error =
      std::fabs(product) >= std::fabs(c) ? product - nearest + c : c - double{nearest} + product;
  const bool moves = std::isfinite(nearest) & (error != 0) & (to_bits(nearest) % 2 == 0);
  const bool moves_out = (error < 0) == (to_bits(nearest) >> 31 == 1);
  return to_float(to_bits(nearest) + (moves ? (moves_out ? 1 : -1) : 0));
}

template <float (*kPick)(float, float)>
float keeping_nan(float a, float b) {
  return a != a || b != b ? a + b : kPick(a, b);
}

template <float (*kPick)(float, float)>
void emit_extremum(Decoder& decoder, Type type) {
  if (decoder.operands_left() == 4 && decoder.take("abs")) {
    emit_float(decoder, type, [](float a, float b, float c) {
      return kPick(kPick(std::fabs(a), std::fabs(b)), std::fabs(c));
    });
  } else if (decoder.operands_left() == 4) {
    emit_float(decoder, type, [](float a, float b, float c) { return kPick(kPick(a, b), c); });
  } else {
    emit_float(decoder, type, [](float a, float b) { return kPick(a, b); });
  }
}

template <float (*kPick)(float, float)>
float with_xor_of_signs(float a, float b) {
  return std::copysign(kPick(std::fabs(a), std::fabs(b)), to_float(to_bits(a) ^ to_bits(b)));
}

template <float (*kPick)(float, float)>
void decode_sign_handling(Decoder& decoder, Type type) {
  if (!decoder.take("xorsign")) return emit_extremum<kPick>(decoder, type);
  decoder.require({"abs"});
  emit_float(decoder, type, [](float a, float b) { return with_xor_of_signs<kPick>(a, b); });
}

template <float (*kPick)(float, float)>
void decode_extremum(Decoder& decoder, Type type) {
  decoder.take("NaN") ? decode_sign_handling<keeping_nan<kPick>>(decoder, type)
                      : decode_sign_handling<kPick>(decoder, type);
}

// The Taylor series of 2^r for |r| <= 1/2, scaled in two steps to reach both ends of the range.
inline float exp2_of(float x) {
  const float clamped = x > -160.0F ? (x < 160.0F ? x : 160.0F) : -160.0F;
  const float whole = std::nearbyint(clamped);
  const float t = (clamped - whole) * 0.693147180559945309F;
  float sum = 1.0F;
  for (int n = 8; n >= 1; --n) sum = 1.0F + sum * (t * (1.0F / n));
  const int power = static_cast<int>(whole);
  const float result =
      sum * to_float((power / 2 + 127) << 23) * to_float((power - power / 2 + 127) << 23);
  return x != x ? x : x > -160.0F ? result : 0.0F;
}

void decode_function(Decoder& decoder) {
  const Type type = decoder.take_type();
  const std::string& opcode = decoder.opcode();
  decoder.require_any({"approx", "rn"});
  if (opcode == "ex2") emit_float(decoder, type, [](float a) { return exp2_of(a); });
  if (opcode == "lg2") emit_float(decoder, type, [](float a) { return std::log2(a); });
  if (opcode == "rcp") emit_float(decoder, type, [](float a) { return 1.0F / a; });
  if (opcode == "sqrt") emit_float(decoder, type, [](float a) { return std::sqrt(a); });
  if (opcode == "rsqrt") emit_float(decoder, type, [](float a) { return 1.0F / std::sqrt(a); });
}

void decode_divide(Decoder& decoder, Type type) {
  if (decoder.require_any({"rn", "full", "approx"}) == "approx") {
    // It multiplies by a reciprocal that is 0 for divisors above 2^126.
    emit_float(decoder, type, [](float a, float b) { return a * flush_subnormal(1.0F / b); });
  } else {
    emit_float(decoder, type, [](float a, float b) { return a / b; });
  }
}

void decode_copysign(Decoder& decoder) {
  decoder.require({"f32"});
  emit_lanewise(decoder, [](float sign, float value) { return std::copysign(value, sign); });
}

void decode_testp(Decoder& decoder) {
  const std::string test = decoder.require_any({"finite", "infinite", "number", "notanumber"});
  decoder.require({"f32"});
  if (test == "finite") emit_lanewise(decoder, [](float a) { return std::isfinite(a); });
  if (test == "infinite") emit_lanewise(decoder, [](float a) { return std::isinf(a); });
  if (test == "number") emit_lanewise(decoder, [](float a) { return !std::isnan(a); });
  if (test == "notanumber") emit_lanewise(decoder, [](float a) { return std::isnan(a); });
}

}  // namespace

void decode_float_arithmetic(Decoder& decoder, Type type) {
  const std::string& opcode = decoder.opcode();
  if (opcode == "min") return decode_extremum<float_min>(decoder, type);
  if (opcode == "max") return decode_extremum<float_max>(decoder, type);
  if (opcode == "div") return decode_divide(decoder, type);
  if (opcode == "neg") return emit_float(decoder, type, [](float a) { return -a; });
  if (opcode == "abs") return emit_float(decoder, type, [](float a) { return std::fabs(a); });

  const std::string rounding =
      type.bits == 32 ? decoder.take_any({"rn", "rz", "rm", "rp"}) : decoder.take_any({"rn"});
  if (opcode == "add") {
    emit_float(decoder, type, [](float a, float b) { return a + b; });
  } else if (opcode == "sub") {
    emit_float(decoder, type, [](float a, float b) { return a - b; });
  } else if (opcode == "mul") {
    emit_float(decoder, type, [](float a, float b) { return a * b; });
  } else if (opcode == "fma" && type.bits == 16) {
    emit_half(decoder, type, 3,
              lanewise<2>([](float a, float b, float c) { return fma_to_odd(a, b, c); }));
  } else if (opcode == "fma" || opcode == "mad") {
    emit_float(decoder, type, [](float a, float b, float c) { return std::fma(a, b, c); });
  } else {
    fail("unsupported", "this type");
  }
  apply_rounding(decoder, rounding);
  if (type == kF32 && decoder.take("sat")) {
    const Reg result{decoder.kernel().code.back().rows[0], 32};
    decoder.emit(lanewise([](float a) { return float_min(float_max(a, 0.0F), 1.0F); }),
                 {result, result});
  }
}

void add_float_opcodes(OpcodeTable& table) {
  table["fma"] = [](Decoder& decoder) { decode_float_arithmetic(decoder, decoder.take_type()); };
  table["ex2"] = table["lg2"] = table["rcp"] = table["sqrt"] = table["rsqrt"] = decode_function;
  table["copysign"] = decode_copysign;
  table["testp"] = decode_testp;
}

}  // namespace ptx
