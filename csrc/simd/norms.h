// Norms, softmax and reductions along the rows of a block.
//
// Each stage goes through all rows before the next starts, so that the rows' long chains of latency overlap.
#pragma once

#include "simd/elementary.h"

namespace tierbench {
namespace {

template <class Fold>
TIERBENCH_INLINE float fold_floats(const Fp32Reader& x, Index r, Index values) {
  return fold_row<Fold>(values, [&](Index at, Index count) TIERBENCH_LAMBDA { return x(r, at, count); });
}

void reduce_rows(Operation operation, RowSource source, Index values, const RowTarget& target) {
  const Fp32Reader x{source};
  const float divisor = operation == Operation::kRowMean ? values : 1;
  write_rows(target, [&](Index r, Index, Index) TIERBENCH_LAMBDA {
    if (operation == Operation::kRowMax) return splat(fold_floats<Greatest>(x, r, values));
    return splat(fold_floats<Sum>(x, r, values) / divisor);
  });
}

void softmax_rows(bool takes_logarithm, RowSource source, const RowTarget& original) {
  const RowTarget target = original;
  const Fp32Reader x{source}, powers{{reinterpret_cast<const Byte*>(target.data), 4 * target.stride}};
  float tops[kMostFinishRows], totals[kMostFinishRows];
  for (Index r = 0; r < target.rows; ++r) {
    tops[r] = fold_floats<Greatest>(x, r, target.columns);
  }
  for (Index r = 0; r < target.rows; ++r) {
    const float top = tops[r];
    const float total = fold_row<Sum>(target.columns, [&](Index at, Index count) TIERBENCH_LAMBDA {
      const F32 value = exponential(x(r, at, count) - top);
      if (!takes_logarithm) store_first(target.data + r * target.stride + at, value, 4 * count);
      return value;
    });
    totals[r] = takes_logarithm ? __builtin_logf(total) : 1 / total;
  }
  write_rows(target, [&](Index r, Index at, Index count) TIERBENCH_LAMBDA {
    return takes_logarithm ? x(r, at, count) - tops[r] - totals[r] : powers(r, at, count) * totals[r];
  });
}

// A mean far larger than the spread is rounded by much of that spread. So the mean of the deviations from it
// is found too, and corrects it.
template <bool kCentres>
void standardize(RowSource source, float epsilon, const float* gain, const float* shift,
                 const RowTarget target) {
  const Fp32Reader x{source};
  const Index values = target.columns;
  const float share = 1.0f / values;
  float means[kMostFinishRows], corrections[kMostFinishRows], factors[kMostFinishRows];
  for (Index r = 0; r < target.rows; ++r) {
    means[r] = kCentres ? fold_floats<Sum>(x, r, values) * share : 0;
  }
  for (Index r = 0; r < target.rows; ++r) {
    const float mean = kCentres ? means[r] : 0;
    F32 deviations{};
    factors[r] = share * fold_row<Sum>(values, [&](Index at, Index count) TIERBENCH_LAMBDA {
                   const F32 deviation = x(r, at, count) - mean;
                   deviations += first_lanes(deviation, count, 0);
                   return deviation * deviation;
                 });
    corrections[r] = kCentres ? fold_lanes<Sum>(deviations) * share : 0;
  }
  for (Index r = 0; r < target.rows; ++r) {
    const float variance = factors[r] - corrections[r] * corrections[r];
    factors[r] = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + epsilon);
  }
  write_rows(target, [&](Index r, Index at, Index count) TIERBENCH_LAMBDA {
    F32 value = (kCentres ? x(r, at, count) - means[r] - corrections[r] : x(r, at, count)) * factors[r];
    if (gain) value *= load_first<F32>(gain + at, 4 * count);
    return shift ? value + load_first<F32>(shift + at, 4 * count) : value;
  });
}

void standardize_rows(bool centres, RowSource source, float epsilon, const float* gain, const float* shift,
                      const RowTarget& target) {
  (centres ? standardize<true> : standardize<false>)(source, epsilon, gain, shift, target);
}

// `squares` has zeros on either side of the row's place.
void lrn_row(const float* source, Index values, const Lrn lrn, float* squares, float* target) {
  float* middle = squares + (lrn.size - 1) / 2;
  for (Index i = 0; i < values; ++i) {
    middle[i] = source[i] * source[i];
  }
  for (Index at = 0; at < values; at += kLanes) {
    F32 sum{};
    for (Index i = 0; i < lrn.size; ++i) {
      sum += load<F32>(squares + at + i);
    }
    store(target + at, lrn.offset + sum * (lrn.alpha / lrn.size));
  }
  if (lrn.beta == 0.75f) {  // as nearly every network has it
    for (Index i = 0; i < values; ++i) {
      const float root = __builtin_sqrtf(target[i]);
      target[i] = source[i] / (root * __builtin_sqrtf(root));
    }
  } else {
    for (Index i = 0; i < values; ++i) {
      target[i] = source[i] * __builtin_powf(target[i], -lrn.beta);
    }
  }
}

void lrn_rows(RowSource source, Lrn lrn, float* squares, const RowTarget& target) {
  __builtin_memset(squares, 0, 4 * (target.columns + lrn.size + kLanes));
  for (Index r = 0; r < target.rows; ++r) {
    lrn_row(float_row(source, r), target.columns, lrn, squares, target.data + r * target.stride);
  }
}

void add_norms(RowKernels& set) {
  set.softmax = softmax_rows;
  set.lrn = lrn_rows;
  set.standardize = standardize_rows;
  set.reduce = reduce_rows;
}

}  // namespace
}  // namespace tierbench
