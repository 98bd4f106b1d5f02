// The work that a driver is given, and the machine that it runs on.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "kernel_set.h"
#include "thread_pool.h"

namespace tierbench {

struct Axis {
  Index size;
  Index kernel;
  Index stride;
  Index dilation;
  Index padding;  // before the first pixel
  Index outputs;

  // The input position under one tap of an output; outside the input where it is padding.
  Index source(Index output, Index tap) const { return output * stride - padding + tap * dilation; }
};

// The taps of one axis that fall inside the input.
struct TapRange {
  Index first, end;

  Index count() const { return end - first; }
  bool has(Index tap) const { return first <= tap && tap < end; }
  bool operator==(const TapRange& other) const { return first == other.first && end == other.end; }
};

inline TapRange taps_inside(const Axis& axis, Index output) {
  TapRange taps{0, axis.kernel};
  while (taps.first < taps.end && axis.source(output, taps.first) < 0)
    ++taps.first;
  while (taps.first < taps.end && axis.source(output, taps.end - 1) >= axis.size)
    --taps.end;
  return taps;
}

// These three are of one value. The first is of a host operand.
inline Index value_bytes(Precision precision) {
  return precision == kFp32 ? 4 : (precision >= kInt8 ? 1 : 2);
}

inline Index output_bytes(Output output) {
  return output <= Output::kFloat ? 4 : (output <= Output::kBf16 ? 2 : 1);
}

inline Index residual_bytes(Output output) { return output_bytes(output) == 2 ? 2 : 4; }

template <class T>
const T* advanced(const T* optional, Index offset) {
  return optional ? optional + offset : nullptr;
}

// An NHWC convolution. A GEMM is the 1x1 convolution of images one pixel high and M wide.
struct Problem {
  Precision precision;
  Index images;
  Axis y;
  Axis x;
  Index channels;
  Index filters;
  Index groups;
  int pad_value;
  bool weights_per_image;  // a batched GEMM
  Output output;
  float low;
  float high;
  Activation activation;
  bool quantizes_input;  // which is then fp32; see dynamic.cpp
  bool packed_input;     // see Compare for the layout
  bool packed_output;    // only with thresholds

  Index taps() const { return y.kernel * x.kernel; }
  Index group_channels() const { return channels / groups; }
  Index pixels() const { return images * y.outputs * x.outputs; }
  std::int64_t macs() const { return pixels() * filters * taps() * group_channels(); }
  bool integer() const { return precision >= kInt8; }
  Index value_bytes() const { return tierbench::value_bytes(precision); }
  int levels() const { return output == Output::kBinary ? 1 : 2; }
  Index input_bytes(Index values) const {
    if (quantizes_input) return 4 * values;
    return packed_input ? values / (precision == kBinary ? 8 : 4) : values * value_bytes();
  }
  Index output_bytes(Index values) const {
    return packed_output ? values * levels() / 8 : values * tierbench::output_bytes(output);
  }
  Index residual_bytes(Index values) const { return values * tierbench::residual_bytes(output); }
  bool padded() const {
    const auto overhangs = [](const Axis& a) {
      return a.padding > 0 || (a.outputs - 1) * a.stride + (a.kernel - 1) * a.dilation >= a.size;
    };
    return overhangs(y) || overhangs(x);
  }
  // Whether each output pixel reads just the input pixel of the same number.
  bool pointwise() const { return taps() == 1 && y.stride == 1 && x.stride == 1 && !padded(); }
};

// The arrays of an epilogue, which Finish describes. Any may be null.
struct Stages {
  const float* scale;
  const float* bias;
  const Byte* residual;
  const double* exact;  // the scale and then the bias, before they were rounded to fp32
  const float* coefficients;
  const float* slopes;
  const Byte* table;
};

// Host arrays, contiguous.
struct Operands : Stages {
  const Byte* input;
  Byte* output;
  const std::int32_t* thresholds;  // these may be null
  const float* weight_zeros;
  const float* input_sums = nullptr;
};

// Whether a kernel that has whole sums can store them itself, epilogue and all.
inline bool fusable(const Problem& problem, const Layouts& kernel) {
  return problem.output == kernel.fused_output && !problem.integer() &&
         problem.activation == Activation::kNone;
}

inline Fused fused_at(const Problem& problem, const Operands& operands, Index pixel, Index filter) {
  return {true,
          advanced(operands.scale, filter),
          advanced(operands.bias, filter),
          advanced(operands.residual, problem.residual_bytes(pixel * problem.filters + filter)),
          problem.low,
          problem.high};
}

// `value(row, column)` must outlive the result.
template <class Value>
Exact exact_from(const Value& value) {
  return {[](const void* context, int row, int column) {
            return (*static_cast<const Value*>(context))(row, column);
          },
          &value};
}

inline constexpr auto kInOrder = [] {
  std::array<Index, kMostFinishRows> rows{};
  for (int row = 0; row < kMostFinishRows; ++row) {
    rows[row] = row;
  }
  return rows;
}();

struct Machine {
  const KernelSet& kernels;
  std::shared_ptr<ThreadPool> pool;
  Index l2_bytes;  // per thread

  // A thread is worth waking for a few microseconds of work, here counted in vector multiplications.
  int useful_threads(double multiplications) const {
    return std::clamp<double>(multiplications / (1 << 13), 1, pool->threads());
  }

  // Sends `rows` x `columns` of sums through the epilogue, to the output from channel `filter` on. They are
  // of consecutive pixels from `pixel`, at most kMostFinishRows of them, or of those that `pixels` lists.
  void finish(const Problem& problem, const Operands& operands, const Byte* sums, Index sums_stride,
              Index pixel, int rows, Index filter, int columns, const Index* pixels = kInOrder.data()) const {
    const Index at = pixel * problem.filters + filter;
    if (operands.thresholds) {
      return kernels.compare({problem.levels(), problem.packed_output, sums, sums_stride, rows, columns,
                              operands.thresholds + filter, operands.output, at, pixels, problem.filters});
    }
    const auto exact = [&](int row, int column) {
      const std::int32_t sum = reinterpret_cast<const std::int32_t*>(sums + row * sums_stride)[column];
      const double* scale = operands.exact + filter + column;
      const auto* residual = reinterpret_cast<const float*>(operands.residual);
      return sum * scale[0] + scale[problem.filters] +
             (residual ? residual[at + pixels[row] * problem.filters + column] : 0);
    };
    kernels.finish[static_cast<int>(problem.output)](
        {problem.integer(),
         sums,
         sums_stride,
         rows,
         columns,
         advanced(operands.scale, filter),
         advanced(operands.bias, filter),
         advanced(operands.residual, problem.residual_bytes(at)),
         problem.low,
         problem.high,
         operands.output + problem.output_bytes(at),
         pixels,
         problem.filters,
         operands.exact && problem.integer() ? exact_from(exact) : Exact{},
         problem.activation,
         operands.coefficients,
         advanced(operands.slopes, filter),
         operands.table,
         advanced(operands.weight_zeros, filter),
         operands.weight_zeros ? operands.input_sums + pixel : nullptr});
  }
};

// Part `i` of `total` cut into `parts` that differ by at most one starts here.
constexpr Index share_start(Index total, Index parts, Index i) { return total * i / parts; }

}  // namespace tierbench
