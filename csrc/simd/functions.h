// The exponential and the activations. Each is right to a few parts in 10^7 of its argument, or of 1 if that
// is more. A NaN stays a NaN.
//
// Each changes several vectors in place, side by side: a processor cannot look far enough ahead to overlap
// such long chains by itself.
#pragma once

#include "simd/registers.h"
#include "simd/targets.h"

namespace tierbench {
namespace {

// Replaces each x[i] by change(x[i], i). Unless they are pinned, GCC puts each chain back in one piece.
template <int kCount, class Change>
TIERBENCH_INLINE void abreast(F32 (&x)[kCount], Change change) {
  TIERBENCH_UNROLL
  for (int i = 0; i < kCount; ++i) {
    x[i] = pinned(change(x[i], i));
  }
}

// The terms go from the highest power down.
template <int kCount, int kTerms>
TIERBENCH_INLINE void polynomial(const F32 (&x)[kCount], const float (&terms)[kTerms], F32 (&sums)[kCount]) {
  TIERBENCH_UNROLL
  for (int i = 0; i < kCount; ++i) {
    sums[i] = x[i] * terms[0] + terms[1];
  }
  TIERBENCH_UNROLL
  for (int term = 2; term < kTerms; ++term) {
    abreast(sums, [&](F32 sum, int i) { return sum * x[i] + terms[term]; });
  }
}

// For x from -126 to 127. The terms are a minimax fit of 2^r from -1/2 to 1/2, which is off by 1e-7.
template <int kCount>
TIERBENCH_INLINE void power_of_two(F32 (&x)[kCount]) {
  constexpr float kTerms[] = {0.00132647423f, 0.00967151798f, 0.0555073376f, 0.24022242f, 0.693146978f, 1};
  F32 shifted[kCount] = {}, powers[kCount];
  abreast(shifted, [&](F32, int i) { return x[i] + (kRounder + 127); });
  abreast(x, [&](F32 each, int i) { return each - (shifted[i] - (kRounder + 127)); });
  polynomial(x, kTerms, powers);
  abreast(x, [&](F32, int i) { return powers[i] * F32(U32(shifted[i]) << 23); });
}

constexpr float kLog2E = 1.44269504f;

// Gives numerator(x) / (1 + 2^exponent(x)), or zero where that power is over 2^100.
template <int kCount, class Numerator, class Exponent>
TIERBENCH_INLINE void over_one_plus_power(F32 (&x)[kCount], Numerator numerator, Exponent exponent) {
  F32 powers[kCount] = {};
  abreast(powers, [&](F32, int i) { return exponent(x[i]); });
  abreast(x, [&](F32 each, int i) { return powers[i] > 100 ? F32{} : numerator(each); });
  abreast(powers, [](F32 each, int) { return clip(each, splat(-100), splat(100)); });
  power_of_two(powers);
  abreast(x, [&](F32 each, int i) { return each / (1 + powers[i]); });
}

template <int kCount>
TIERBENCH_INLINE void sigmoid(F32 (&x)[kCount]) {
  over_one_plus_power(x, [](F32) { return splat(1); }, [](F32 each) { return each * -kLog2E; });
}

template <int kCount>
TIERBENCH_INLINE void hyperbolic_tangent(F32 (&x)[kCount]) {
  over_one_plus_power(x, [](F32) { return splat(2); }, [](F32 each) { return each * (2 * kLog2E); });
  abreast(x, [](F32 each, int) { return 1 - each; });
}

template <int kCount>
TIERBENCH_INLINE void swish(F32 (&x)[kCount], float alpha) {
  over_one_plus_power(x, [](F32 each) { return each; }, [=](F32 each) { return each * (-alpha * kLog2E); });
}

template <int kCount>
TIERBENCH_INLINE void gelu_by_tanh(F32 (&x)[kCount]) {
  constexpr float kFactor = -2 * 0.797884561f * kLog2E;  // the square root of 2 / pi
  over_one_plus_power(
      x, [](F32 each) { return each; },
      [](F32 each) { return each * (each * each * (0.044715f * kFactor) + kFactor); });
}

// It is max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail. The terms are a minimax fit of
// log2 Q from 0 to 6.
template <int kCount>
TIERBENCH_INLINE void gelu(F32 (&x)[kCount]) {
  constexpr float kTerms[] = {
      2.65748063e-5f, -7.11021805e-4f, 7.88569866e-3f, -0.0531052411f, -0.459001816f, -1.15112768f, -1};
  F32 sizes[kCount] = {}, tails[kCount];
  abreast(sizes, [&](F32, int i) { return 6 < magnitude(x[i]) ? splat(6) : magnitude(x[i]); });
  polynomial(sizes, kTerms, tails);
  power_of_two(tails);
  abreast(x, [&](F32 each, int i) { return (0 > each ? F32{} : each) - sizes[i] * tails[i]; });
}

TIERBENCH_INLINE F32 hard_sigmoid(F32 x, float slope, float middle) {
  return clip(x * slope + middle, F32{}, splat(1));
}

// The same functions of a single vector.
template <void (*kFunction)(F32 (&)[1])>
TIERBENCH_INLINE F32 alone(F32 x) {
  F32 one[] = {x};
  kFunction(one);
  return one[0];
}
TIERBENCH_INLINE F32 power_of_two(F32 x) { return alone<power_of_two<1>>(x); }
TIERBENCH_INLINE F32 sigmoid(F32 x) { return alone<sigmoid<1>>(x); }
TIERBENCH_INLINE F32 hyperbolic_tangent(F32 x) { return alone<hyperbolic_tangent<1>>(x); }

template <int kTerms>
TIERBENCH_INLINE F32 polynomial(F32 x, const float (&terms)[kTerms]) {
  F32 sum[1];
  polynomial({x}, terms, sum);
  return sum[0];
}

}  // namespace
}  // namespace tierbench
