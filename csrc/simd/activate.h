// The first half of an epilogue that has an activation: from sums to activated floats.
#pragma once

#include "pass_kernels.h"
#include "simd/functions.h"

namespace tierbench {
namespace {

// Where the floats go: row r to `rows[r]` times `row_length`, or to r times that if `rows` is null.
struct Activated {
  float* values;
  const Index* rows;
  Index row_length;
};

// Goes down one vector of columns at a time. Its rows are independent, so their long chains overlap.
template <class Function>
__attribute__((noinline)) void activate_with(const Finish job, const Activated to, Function function) {
  const float gain = job.coefficients ? job.coefficients[kGain] : 1;
  const float offset = job.coefficients ? job.coefficients[kOffset] : 0;
  const auto column = [&](int first, int count) __attribute__((always_inline)) {
    const auto per_column = [&](const float* values, float otherwise) {
      return values ? load_first<F32>(values + first, 4 * count) : splat(otherwise);
    };
    const F32 scale = per_column(job.scale, 1), bias = per_column(job.bias, 0);
    const F32 slope = per_column(job.slopes, job.coefficients ? job.coefficients[kAlpha] : 0);
    const F32 zeros = per_column(job.weight_zeros, 0);
    const auto down = [&](auto result) __attribute__((always_inline)) {
      for (int r = 0; r < job.rows; ++r) {
        const I32 raw = load<I32>(job.sums + r * job.sums_stride + 4 * first);
        F32 sum = job.integer_sums ? __builtin_convertvector(raw, F32) : F32(raw);
        if (job.weight_zeros) sum -= zeros * job.input_sums[job.out_rows[r]];
        store_first(to.values + (to.rows ? to.rows[r] : r) * to.row_length + first,
                    result(function(sum * scale + bias, slope)), 4 * count);
      }
    };
    if (gain == 1 && offset == 0) return down([](F32 value) { return value; });
    down([&](F32 value) { return value * gain + offset; });
  };
  int first = 0;
  for (; first + kLanes <= job.columns; first += kLanes) {
    column(first, kLanes);
  }
  if (first < job.columns) column(first, job.columns % kLanes);
}

// Leaves out the residual, the clip and the output's type.
__attribute__((unused)) void activate(const Finish& job, const Activated to) {
  const float alpha = job.coefficients ? job.coefficients[kAlpha] : 0;
  const float beta = job.coefficients ? job.coefficients[kBeta] : 0;
  const auto with = [&](auto function) { activate_with(job, to, function); };
  switch (job.activation) {
    case Activation::kNone:
      return with([](F32 x, F32) { return x; });
    case Activation::kGelu:
      return with([](F32 x, F32) { return gelu(x); });
    case Activation::kGeluByTanh:
      return with([](F32 x, F32) { return gelu_by_tanh(x); });
    case Activation::kSwish:
      return with([factor = -alpha * kLog2E](F32 x, F32) { return times_sigmoid(x, x * factor); });
    case Activation::kHardSwish:
      return with([=](F32 x, F32) { return x * hard_sigmoid(x, alpha, beta); });
    case Activation::kHardSigmoid:
      return with([=](F32 x, F32) { return hard_sigmoid(x, alpha, beta); });
    case Activation::kLeakyRelu:
    case Activation::kPrelu:
      return with([](F32 x, F32 slope) { return leaky(x, slope); });
    case Activation::kSigmoid:
      return with([](F32 x, F32) { return sigmoid(x); });
    case Activation::kTanh:
      return with([](F32 x, F32) { return hyperbolic_tangent(x); });
  }
}

}  // namespace
}  // namespace tierbench
