// Elementary functions over the whole range of floats, with small relative errors. The activations in
// functions.h are cheaper, since they need neither.
#pragma once

#include "simd/functions.h"
#include "simd/rows.h"

namespace tierbench {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // an exponent times the first is exact

TIERBENCH_INLINE F32 with_sign_of(F32 size, F32 sign) { return F32(U32(size) | (U32(sign) & 0x80000000)); }

TIERBENCH_INLINE F32 square_root(F32 x) {
  for (int i = 0; i < kLanes; ++i) {
    x[i] = __builtin_sqrtf(x[i]);
  }
  return x;
}

// 2^(n - 1) x 2 e^r, with |r| at most ln(2) / 2, where seven terms of the series leave 1.2e-7. The factor of
// two lets n reach 128. Results below 5e-38 are flushed to zero.
TIERBENCH_INLINE F32 exponential(F32 x) {
  const F32 held = clip(x, splat(-86), splat(89));
  const F32 shifted = held * kLog2E + kRounder;
  const F32 n = shifted - kRounder;
  constexpr float kTerms[] = {2.0f / 720, 2.0f / 120, 2.0f / 24, 2.0f / 6, 1, 2, 2};
  const F32 series = polynomial(held - n * kLn2High - n * kLn2Low, kTerms);
  return x < -86 ? F32{} : series * F32((U32(shifted) + 126) << 23);
}

// With x = 2^n m, and m within a factor of sqrt 2 from 1, it is n ln 2 + 2 atanh((m - 1) / (m + 1)).
TIERBENCH_INLINE F32 logarithm(F32 x) {
  const I32 subnormal = x < 0x1p-126f;
  const U32 bits = U32(subnormal ? x * 0x1p23f : x);
  const I32 exponent = I32(bits - 0x3f3504f3) >> 23;
  const F32 m = F32(bits - (U32(exponent) << 23));
  const F32 n = __builtin_convertvector(exponent - (subnormal & 23), F32);
  const F32 ratio = (m - 1) / (m + 1);
  constexpr float kTerms[] = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
  const F32 result = ratio * polynomial(ratio * ratio, kTerms) + n * kLn2Low + n * kLn2High;
  const F32 special = x == 0 ? splat(-kInfinity) : (x < 0 ? splat(__builtin_nanf("")) : x);
  return (x > 0) & (x < kInfinity) ? result : special;
}

// The Taylor series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun, which is off by 1.5e-7.
TIERBENCH_INLINE F32 error_function(F32 x) {
  constexpr float kSeries[] = {-1.0f / 1320, 1.0f / 216, -1.0f / 42, 1.0f / 10, -1.0f / 3, 1};
  constexpr float kTail[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
  const F32 size = magnitude(x);
  const F32 far = 1 - polynomial(1 / (1 + 0.3275911f * size), kTail) * exponential(-x * x);
  return size < 0.5f ? 1.12837917f * x * polynomial(x * x, kSeries) : with_sign_of(far, x);
}

// The relative error grows with |y ln x|, but a square is rounded only once.
TIERBENCH_INLINE F32 power(F32 x, F32 y) {
  const auto whole = [](F32 value) TIERBENCH_LAMBDA {
    return (value >= 0x1p23f) | ((value + 0x1p23f) - 0x1p23f == value);
  };
  const I32 integer = whole(magnitude(y)), odd = integer & ~whole(magnitude(y) * 0.5f);
  const F32 size = (y == 0) | (magnitude(x) == 1) ? splat(1) : exponential(y * logarithm(magnitude(x)));
  const F32 result = (x < 0) & ~integer ? splat(__builtin_nanf("")) : (odd ? with_sign_of(size, x) : size);
  return y == 2 ? x * x : result;
}

}  // namespace
}  // namespace tierbench
