// Floating-point instructions that C++ cannot ask for by name.
#pragma once

#include <cstdint>

#include "base.h"

namespace b200_attn::ptx {

inline constexpr float kInfinity = __builtin_huge_valf();

__device__ __forceinline__ float ex2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float lg2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float sqrt(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// Clamps x to [-limit, limit] in one instruction, and keeps a NaN.
__device__ __forceinline__ float clamp_magnitude(float x, float limit) {
  float y;
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(y) : "f"(x), "f"(limit));
  return y;
}

// Rounds two values to 16 bits each, `low` into the low half.
template <DataType kType>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DataType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kType == DataType::kFp16);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The same, but whatever is beyond the type's range, infinity too, gives its largest number.
template <DataType kType>
__device__ __forceinline__ uint32_t pack_finite(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DataType::kBf16) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kType == DataType::kFp16);
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Rounds four values to integers, and clamps each to a byte, `a` to the lowest. A NaN gives 0.
// ptxas makes two instructions of it.
#define B200_ATTN_PACK_BYTES(type)                      \
  asm("{ .reg .s32 a, b, c, d, high;\n"                 \
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;\n" \
      "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n" \
      "cvt.pack.sat." type                              \
      ".s32.b32 high, d, c, 0;\n"                       \
      "cvt.pack.sat." type ".s32.b32 %0, b, a, high; }" \
      : "=r"(word)                                      \
      : "f"(a), "f"(b), "f"(c), "f"(d))

template <bool kIsSigned>
__device__ __forceinline__ uint32_t pack_bytes(float a, float b, float c, float d) {
  uint32_t word;
  if constexpr (kIsSigned) {
    B200_ATTN_PACK_BYTES("s8");
  } else {
    B200_ATTN_PACK_BYTES("u8");
  }
  return word;
}

#undef B200_ATTN_PACK_BYTES

// The same for e4m3. A NaN stays one.
__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// Adds the two halves of a word of e4m3 values to a pair of fp16 sums.
__device__ __forceinline__ void add_e4m3(uint32_t& sums, uint32_t word) {
  asm("{ .reg .b16 low, high; .reg .b32 a, b;\n"
      "mov.b32 {low, high}, %1;\n"
      "cvt.rn.f16x2.e4m3x2 a, low; cvt.rn.f16x2.e4m3x2 b, high;\n"
      "add.rn.f16x2 a, a, b; add.rn.f16x2 %0, %0, a; }"
      : "+r"(sums)
      : "r"(word));
}

template <DataType kType>
__device__ __forceinline__ float widen(uint16_t bits) {
  if constexpr (kType == DataType::kBf16) {
    return __uint_as_float(uint32_t{bits} << 16);
  } else {
    static_assert(kType == DataType::kFp16);
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
  }
}

// Half 0 or 1 of a word. For bf16 that is one instruction, which widen() of a cast is not.
template <DataType kType>
__device__ __forceinline__ float widen_half(uint32_t pair, int half) {
  if constexpr (kType == DataType::kBf16) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    return widen<kType>(static_cast<uint16_t>(pair >> 16 * half));
  }
}

// Arithmetic on pairs: one f32x2 instruction on Blackwell, and two with the same results before it.
#if __CUDA_ARCH__ >= 1000
__device__ __forceinline__ float2 add(float2 a, float2 b) { return __fadd2_rn(a, b); }
__device__ __forceinline__ float2 add_down(float2 a, float2 b) { return __fadd2_rd(a, b); }
__device__ __forceinline__ float2 mul(float2 a, float2 b) { return __fmul2_rn(a, b); }
__device__ __forceinline__ float2 fma(float2 a, float2 b, float2 c) { return __ffma2_rn(a, b, c); }
#else
__device__ __forceinline__ float2 add(float2 a, float2 b) {
  return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y)};
}
__device__ __forceinline__ float2 add_down(float2 a, float2 b) {
  return {__fadd_rd(a.x, b.x), __fadd_rd(a.y, b.y)};
}
__device__ __forceinline__ float2 mul(float2 a, float2 b) {
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y)};
}
__device__ __forceinline__ float2 fma(float2 a, float2 b, float2 c) {
  return {__fmaf_rn(a.x, b.x, c.x), __fmaf_rn(a.y, b.y, c.y)};
}
#endif

__device__ __forceinline__ float2 both(float x) { return {x, x}; }

}  // namespace b200_attn::ptx
