// Rounds floats to int8 with a scale that is found at run time.
#pragma once

#include "pass_kernels.h"
#include "simd/targets.h"

namespace tierbench {
namespace {

__attribute__((unused)) Range range_of(const float* source, Index values) {
  constexpr int kChains = 4;
  F32 low[kChains] = {}, high[kChains] = {};
  U32 spoiled{};  // the greatest magnitude's bits, which a NaN cannot hide from
  const auto take = [&](int chain, F32 value) __attribute__((always_inline)) {
    low[chain] = value < low[chain] ? value : low[chain];
    high[chain] = value > high[chain] ? value : high[chain];
    spoiled = spoiled < U32(magnitude(value)) ? U32(magnitude(value)) : spoiled;
  };
  Index at = 0;
  for (; at + kChains * kLanes <= values; at += kChains * kLanes) {
    TIERBENCH_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      take(chain, load<F32>(source + at + chain * kLanes));
    }
  }
  for (; at < values; at += kLanes) {
    take(0, load_first<F32>(source + at, 4 * (values - at)));
  }
  for (int chain = 1; chain < kChains; ++chain) {
    take(0, low[chain]);
    take(0, high[chain]);
  }
  Range range{0, 0, true};
  for (int lane = 0; lane < kLanes; ++lane) {
    range.low = low[0][lane] < range.low ? low[0][lane] : range.low;
    range.high = high[0][lane] > range.high ? high[0][lane] : range.high;
    range.finite &= spoiled[lane] < 0x7f800000;
  }
  return range;
}

// It divides, as ONNX does: multiplying by the inverse would round some values the other way.
template <class Extend>
std::int32_t quantize_row(const float* source, Index values, float step, int zero, Byte* target) {
  const U32 rounder = U32(splat(kRounder));
  U32 sums{};
  const auto quantize = [&](Index at, Index count) __attribute__((always_inline)) {
    I32 code = I32(U32(load_first<F32>(source + at, 4 * count) / step + kRounder) - rounder + zero);
    code = code < -128 ? -128 + I32{} : code;
    code = code > 127 ? 127 + I32{} : code;
    store_first(target + at, Extend::low_bytes(code), count);
    sums += U32(code - zero);
  };
  Index at = 0;
  for (; at + kLanes <= values; at += kLanes) {
    quantize(at, kLanes);
  }
  if (at < values) quantize(at, values % kLanes);
  std::uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    total += sums[lane];
  }
  return total;
}

}  // namespace
}  // namespace tierbench
