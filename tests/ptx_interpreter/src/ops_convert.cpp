// cvt. Its registers may be wider than its types.
#include <algorithm>

#include "floats.h"
#include "lanewise.h"

namespace ptx {
namespace {

// It holds every 64-bit integer and every double exactly.
using Exact = long double;

constexpr Type kS32{Type::kSigned, 32};
constexpr Type kF16x2{Type::kFloat, 16, 2};

uint64_t extend(uint64_t bits, Type type) {
  return type.kind == Type::kSigned ? sign_extend(bits, type.bits) : low_bits(bits, type.bits);
}

Exact value_of(uint64_t bits, Type type, bool ftz) {
  if (type.kind == Type::kSigned) return sign_extend(bits, type.bits);
  if (!type.is_float()) return low_bits(bits, type.bits);
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 16) return from_half(low_bits(bits, 16), type.kind == Type::kBfloat);
  return ftz ? flush_subnormal(to_float(bits)) : to_float(bits);
}

// `direction` is the rounding modifier's second letter: n, z, m or p.
Exact round_to_integer(Exact value, char direction) {
  if (direction == 'n') return std::nearbyint(value);
  if (direction == 'z') return std::trunc(value);
  return direction == 'm' ? std::floor(value) : std::ceil(value);
}

float round_to_float(Exact value, char direction) {
  const auto nearest = static_cast<float>(value);
  if (direction == 'z') direction = value < 0 ? 'p' : 'm';
  if (direction == 'm' && nearest > value) return std::nextafter(nearest, -INFINITY);
  if (direction == 'p' && nearest < value) return std::nextafter(nearest, INFINITY);
  return canonical(nearest);
}

uint64_t saturate_to_integer(Exact value, Type type) {
  if (value != value) return type.bits == 64 ? uint64_t{1} << 63 : 0;
  if (type.kind != Type::kSigned) {
    return static_cast<uint64_t>(std::clamp<Exact>(value, 0, low_bits(~uint64_t{0}, type.bits)));
  }
  const Exact limit = std::ldexp(Exact{1}, type.bits - 1);
  return static_cast<int64_t>(std::clamp(value, -limit, limit - 1));
}

// .satfinite puts the largest finite number in place of an infinity, whose bits are one more.
constexpr uint32_t make_finite(uint32_t half, uint32_t infinity) {
  return (half & 0x7FFF) == infinity ? half - 1 : half;
}

void decode_finite_pair(Decoder& decoder, Type to) {
  if (to.kind == Type::kBfloat) {
    emit_lanewise(decoder, [](float high, float low) {
      return make_finite(to_bf16(high), 0x7F80) << 16 | make_finite(to_bf16(low), 0x7F80);
    });
  } else {
    emit_lanewise(decoder, [](float high, float low) {
      return make_finite(to_f16(high), 0x7C00) << 16 | make_finite(to_f16(low), 0x7C00);
    });
  }
}

void decode_pair(Decoder& decoder, Type to) {
  decoder.require({"rn"});
  if (decoder.take("satfinite")) return decode_finite_pair(decoder, to);
  if (to.kind == Type::kBfloat) {
    emit_lanewise(decoder,
                  [](float high, float low) { return to_bf16(high) << 16 | to_bf16(low); });
  } else {
    emit_lanewise(decoder, [](float high, float low) { return to_f16(high) << 16 | to_f16(low); });
  }
}

template <uint32_t (*kRound)(float)>
void decode_to_fp8(Decoder& decoder, Type from) {
  decoder.require({"rn", "satfinite"});
  if (from == kF32) {
    emit_lanewise(
        decoder, [](float high, float low) -> uint16_t { return kRound(high) << 8 | kRound(low); });
  } else if (from == kF16x2) {
    emit_lanewise(decoder, [](uint32_t pair) -> uint16_t {
      return kRound(from_f16(pair >> 16)) << 8 | kRound(from_f16(pair));
    });
  } else {
    fail("unsupported", "these types");
  }
}

template <float (*kWiden)(uint32_t)>
void decode_from_fp8(Decoder& decoder, Type to) {
  decoder.require({"rn"});
  if (to != kF16x2) fail("unsupported", "these types");
  emit_lanewise(decoder, [](uint16_t pair) {
    return to_f16(kWiden(pair >> 8)) << 16 | to_f16(kWiden(pair & 0xFF));
  });
}

// cvt.pack shifts two saturated bytes into the low end of a word.
template <int kLeast, int kMost>
void emit_byte_packing(Decoder& decoder) {
  emit_lanewise(decoder, [](int32_t high, int32_t low, uint32_t rest) -> uint32_t {
    const auto byte = [](int32_t value) { return std::clamp(value, kLeast, kMost) & 0xFF; };
    return rest << 16 | byte(high) << 8 | byte(low);
  });
}

void decode_pack(Decoder& decoder) {
  decoder.require({"sat", "s32", "b32"});
  decoder.require_any({"u8", "s8"}) == "u8" ? emit_byte_packing<0, 255>(decoder)
                                            : emit_byte_packing<-128, 127>(decoder);
}

// The conversions that inner loops use get vector loops. Returns false for all others.
bool emit_common(Decoder& decoder, Type to, Type from, Reg result, Reg source) {
  if (result.bits == 64 || source.bits == 64) return false;
  if (to == kF32 && from == kS32 && decoder.take("rn")) {
    decoder.emit(lanewise([](int32_t a) { return static_cast<float>(a); }), {result, source});
    return true;
  }
  const bool fits_s32 = !to.is_float() && (to == kS32 || to.bits < 32);
  if (from != kF32 || !fits_s32 || !decoder.take("rni")) return false;
  decoder.take("ftz");  // a subnormal rounds to 0 either way
  const auto round = [](float a, int32_t least, int32_t most, uint32_t mask) -> uint32_t {
    const double whole = a != a ? 0.0F : std::nearbyint(a);
    return static_cast<int32_t>(std::min<double>(std::max<double>(whole, least), most)) & mask;
  };
  const auto constant = [&](uint64_t value) { return decoder.symbols().constant(value, 32); };
  decoder.emit(lanewise(round),
               {result, source, constant(saturate_to_integer(-INFINITY, to)),
                constant(saturate_to_integer(INFINITY, to)), constant(low_bits(~0U, result.bits))});
  return true;
}

void decode_cvt(Decoder& decoder) {
  const Type to = decoder.take_type();
  const Type from = decoder.take_type();
  if (to.kind == Type::kE4m3) return decode_to_fp8<to_e4m3>(decoder, from);
  if (to.kind == Type::kE5m2) return decode_to_fp8<to_e5m2>(decoder, from);
  if (from.kind == Type::kE4m3) return decode_from_fp8<from_e4m3>(decoder, to);
  if (from.kind == Type::kE5m2) return decode_from_fp8<from_e5m2>(decoder, to);
  if (to.count == 2 && to.bits == 16 && from == kF32) return decode_pair(decoder, to);
  if (to.count != 1 || from.count != 1) fail("unsupported", "these types");
  const bool saturate = decoder.take("sat");
  const Reg result = decoder.destination(to);
  const Reg source = decoder.source(from);
  // A float saturates to [0, 1] only with .sat, and an integer to its range always.
  if (!(saturate && to.is_float()) && emit_common(decoder, to, from, result, source)) return;
  if (!to.is_float() && !from.is_float() && !saturate) {
    return decoder.emit_scalar(result, {source}, [=](uint64_t bits, uint64_t, uint64_t) {
      return extend(extend(bits, from), to);
    });
  }

  const bool ftz = decoder.take("ftz");
  const std::string integral = decoder.take_any({"rni", "rzi", "rmi", "rpi"});
  const std::string rounding =
      to == kF32 ? decoder.take_any({"rn", "rz", "rm", "rp"}) : decoder.take_any({"rn"});
  decoder.emit_scalar(result, {source}, [=](uint64_t bits, uint64_t, uint64_t) -> uint64_t {
    Exact value = value_of(bits, from, ftz);
    if (!integral.empty()) value = round_to_integer(value, integral[1]);
    if (!to.is_float()) return saturate_to_integer(value, to);
    if (saturate) value = value > 0 ? std::min<Exact>(value, 1) : 0;
    if (to.bits == 64) return std::bit_cast<uint64_t>(static_cast<double>(value));
    const float rounded = round_to_float(value, rounding.empty() ? 'n' : rounding[1]);
    if (to.bits == 16) return to_half(rounded, to.kind == Type::kBfloat);
    return to_bits(ftz ? flush_subnormal(rounded) : rounded);
  });
}

}  // namespace

void add_convert_opcodes(OpcodeTable& table) {
  table["cvt"] = decode_cvt;
  table["cvt.pack"] = decode_pack;
}

}  // namespace ptx
