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

constexpr int kActivatedAbreast = 4;

// Goes down kVectors of columns, with as many rows at a time as keep enough vectors abreast. `count` is of
// the columns in each vector. The last rows may be done twice.
template <int kVectors, class Function>
TIERBENCH_INLINE void activate_columns(const Finish& job, const Activated& to, Function function, int first,
                                       int count) {
  const auto per_column = [&](const float* values, int i, float otherwise) __attribute__((always_inline)) {
    return values ? load_first<F32>(values + first + i % kVectors * kLanes, 4 * count) : splat(otherwise);
  };
  const float alpha = job.coefficients ? job.coefficients[kAlpha] : 0;
  const float gain = job.coefficients ? job.coefficients[kGain] : 1;
  const float offset = job.coefficients ? job.coefficients[kOffset] : 0;
  F32 scale[kVectors] = {}, bias[kVectors] = {};
  abreast(scale, [&](F32, int v) { return per_column(job.scale, v, 1); });
  abreast(bias, [&](F32, int v) { return per_column(job.bias, v, 0); });
  for (int r = 0; r < job.rows; r += kActivatedAbreast / kVectors) {
    const auto row = [&](int i) { return i < kVectors ? r : least(r + i / kVectors, job.rows - 1); };
    F32 x[kActivatedAbreast] = {};
    abreast(x, [&](F32, int i) {
      return load<F32>(job.sums + row(i) * job.sums_stride + 4 * (first + i % kVectors * kLanes));
    });
    if (job.integer_sums) abreast(x, [](F32 sum, int) { return __builtin_convertvector(I32(sum), F32); });
    if (job.weight_zeros) {
      abreast(x, [&](F32 sum, int i) {
        return sum - per_column(job.weight_zeros, i, 0) * job.input_sums[job.out_rows[row(i)]];
      });
    }
    abreast(x, [&](F32 sum, int i) { return sum * scale[i % kVectors] + bias[i % kVectors]; });
    function(x, [&](int i) { return per_column(job.slopes, i, alpha); });
    if (gain != 1 || offset != 0) abreast(x, [&](F32 each, int) { return each * gain + offset; });
    TIERBENCH_UNROLL
    for (int i = 0; i < kActivatedAbreast; ++i) {
      float* target = to.values + (to.rows ? to.rows[row(i)] : row(i)) * to.row_length;
      store_first(target + first + i % kVectors * kLanes, x[i], 4 * count);
    }
  }
}

// Its arguments are copies, since each store might otherwise have changed them.
template <class Function>
__attribute__((noinline, flatten)) void activate_with(const Finish job, const Activated to,
                                                      Function function) {
  int first = 0;
  for (; first + 4 * kLanes <= job.columns; first += 4 * kLanes) {
    activate_columns<4>(job, to, function, first, kLanes);
  }
  if (first + 2 * kLanes <= job.columns) {
    activate_columns<2>(job, to, function, first, kLanes);
    first += 2 * kLanes;
  }
  for (; first < job.columns; first += kLanes) {
    activate_columns<1>(job, to, function, first, least(job.columns - first, kLanes));
  }
}

// Leaves out the residual, the clip and the output's type.
__attribute__((unused)) void activate(const Finish& job, const Activated to) {
  const float alpha = job.coefficients ? job.coefficients[kAlpha] : 0;
  const float beta = job.coefficients ? job.coefficients[kBeta] : 0;
  const auto with = [&](auto function) { activate_with(job, to, function); };
  switch (job.activation) {
    case Activation::kNone:
      return with([](auto&, auto) {});
    case Activation::kGelu:
      return with([](auto& x, auto) { gelu(x); });
    case Activation::kGeluByTanh:
      return with([](auto& x, auto) { gelu_by_tanh(x); });
    case Activation::kSwish:
      return with([=](auto& x, auto) { swish(x, alpha); });
    case Activation::kHardSwish:
      return with([=](auto& x, auto) {
        abreast(x, [=](F32 each, int) { return each * hard_sigmoid(each, alpha, beta); });
      });
    case Activation::kHardSigmoid:
      return with(
          [=](auto& x, auto) { abreast(x, [=](F32 each, int) { return hard_sigmoid(each, alpha, beta); }); });
    case Activation::kLeakyRelu:
    case Activation::kPrelu:
      return with([](auto& x, auto slope) {
        abreast(x, [&](F32 each, int i) { return each < 0 ? each * slope(i) : each; });
      });
    case Activation::kSigmoid:
      return with([](auto& x, auto) { sigmoid(x); });
    case Activation::kTanh:
      return with([](auto& x, auto) { hyperbolic_tangent(x); });
  }
}

}  // namespace
}  // namespace tierbench
