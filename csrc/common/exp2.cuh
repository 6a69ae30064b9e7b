// 2^x on the FMA pipe, which takes load off the exponential unit (an idea of FlashAttention-4).
#pragma once

#include "ptx/math.cuh"

namespace b200_attn {

// The relative error is below 1e-4, a fortieth of bf16's rounding. 0 gives exactly 1, anything up
// to -127 gives 0, and NaN gives NaN. From 127 on the result stays at 2^127, which is out of
// range for OnlineSoftmax.
__device__ __forceinline__ float2 exp2_polynomial(float2 x) {
  using ptx::both;
  // Adding 1.5 * 2^23, rounding down, leaves floor(x) in the low bits. The 127 is fp32's bias.
  constexpr float kShifter = 12582912.0F + 127.0F;
  // FlashAttention-4's minimax fit of 2^r on [0, 1).
  constexpr float kC1 = 0.695146143436431884765625F;
  constexpr float kC2 = 0.227564394474029541015625F;
  constexpr float kC3 = 0.077119089663028717041015625F;

  x = {ptx::clamp_magnitude(x.x, 127.0F), ptx::clamp_magnitude(x.y, 127.0F)};
  const float2 shifted = ptx::add_down(x, both(kShifter));
  const float2 fraction = ptx::add(x, ptx::fma(shifted, both(-1.0F), both(kShifter)));
  float2 p = ptx::fma(fraction, both(kC3), both(kC2));
  p = ptx::fma(p, fraction, both(kC1));
  p = ptx::fma(p, fraction, both(1.0F));
  // A multiplication, as adding to p's exponent bits would turn a NaN into a number.
  const float2 power = {__uint_as_float(__float_as_uint(shifted.x) << 23),
                        __uint_as_float(__float_as_uint(shifted.y) << 23)};
  return ptx::mul(p, power);
}

}  // namespace b200_attn
