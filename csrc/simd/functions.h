// The exponential and the activations, a vector at a time. Each is right to a few parts in 10^7 of its
// argument, or of 1 if that is more. A NaN stays a NaN.
#pragma once

#include "simd/targets.h"

namespace tierbench {
namespace {

// The terms go from the highest power down.
template <int kCount>
TIERBENCH_INLINE F32 polynomial(F32 x, const float (&terms)[kCount]) {
  F32 sum = splat(terms[0]);
  TIERBENCH_UNROLL
  for (int i = 1; i < kCount; ++i) {
    sum = sum * x + terms[i];
  }
  return sum;
}

// For x from -126 to 127. The terms are a minimax fit of 2^r from -1/2 to 1/2, which is off by 1e-7.
TIERBENCH_INLINE F32 power_of_two(F32 x) {
  const F32 shifted = x + kRounder;
  constexpr float kTerms[] = {0.00132647423f, 0.00967151798f, 0.0555073376f, 0.24022242f, 0.693146978f, 1};
  return polynomial(x - (shifted - kRounder), kTerms) * F32((U32(shifted) + 127) << 23);
}

constexpr float kLog2E = 1.44269504f;

// Gives numerator / (1 + 2^exponent). The limit keeps any normal input's result from being subnormal.
TIERBENCH_INLINE F32 over_one_plus_power(F32 numerator, F32 exponent) {
  return numerator / (1 + power_of_two(clip(exponent, splat(-100), splat(100))));
}

TIERBENCH_INLINE F32 sigmoid(F32 x) { return over_one_plus_power(splat(1), x * -kLog2E); }
TIERBENCH_INLINE F32 hyperbolic_tangent(F32 x) { return 1 - over_one_plus_power(splat(2), x * (2 * kLog2E)); }

// Far below zero the result is all but nothing, and the floor keeps it so for any input.
TIERBENCH_INLINE F32 times_sigmoid(F32 x, F32 exponent) {
  return over_one_plus_power(exponent > 100 ? F32{} : x, exponent);
}

TIERBENCH_INLINE F32 gelu_by_tanh(F32 x) {
  constexpr float kFactor = -2 * 0.797884561f * kLog2E;  // the square root of 2 / pi
  return times_sigmoid(x, x * (x * x * (0.044715f * kFactor) + kFactor));
}

// It is max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail. The terms are a minimax fit of
// log2 Q from 0 to 6.
TIERBENCH_INLINE F32 gelu(F32 x) {
  const F32 size = 6 < magnitude(x) ? splat(6) : magnitude(x);
  constexpr float kTerms[] = {
      2.65748063e-5f, -7.11021805e-4f, 7.88569866e-3f, -0.0531052411f, -0.459001816f, -1.15112768f, -1};
  return (0 > x ? F32{} : x) - size * power_of_two(polynomial(size, kTerms));
}

TIERBENCH_INLINE F32 hard_sigmoid(F32 x, float slope, float middle) {
  return clip(x * slope + middle, F32{}, splat(1));
}

TIERBENCH_INLINE F32 leaky(F32 x, F32 slope) { return x < 0 ? x * slope : x; }

}  // namespace
}  // namespace tierbench
