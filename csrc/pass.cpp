#include "pass.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "buffer.h"

namespace tierbench {
namespace {

constexpr Index kChunkValues = 1024;            // of a row; its fp32 copies stay in L1
constexpr Index kSpareValues = kCacheLine / 4;  // kernels write scratch rows in whole vectors
constexpr Index kValuesPerMultiplication = 4;   // in the cost that decides how many threads to wake

Index value_bytes(Storage storage) {
  if (storage == Storage::kFp16 || storage == Storage::kBf16) return 2;
  return storage == Storage::kInt8 ? 1 : 4;
}

class Runner {
 public:
  Runner(const Machine& machine, const Pass& pass, const PassOperands& operands)
      : machine_(machine),
        kernels_(machine.kernels.rows),
        pass_(pass),
        operands_(operands),
        columns_(pass.shape.back()),
        rows_(std::accumulate(pass.shape.begin(), pass.shape.end() - 1, Index{1}, std::multiplies<>())) {}

  void map() const {
    const Index chunks = divide_up(columns_, kChunkValues);
    share(rows_ * chunks, rows_ * columns_, [&](Index first, Index end) {
      alignas(kCacheLine) float scratch[2][kChunkValues];
      for (Index i = first; i < end; ++i) {
        const Index row = i / chunks;
        const Index column = i % chunks * kChunkValues;
        const Index count = std::min(kChunkValues, columns_ - column);
        const float* values = read(0, row, column, count, scratch[0]);
        if (pass_.operation != Operation::kIdentity || (values != scratch[0] && count % kSpareValues)) {
          const float* right = pass_.sources.size() > 1 ? read(1, row, column, count, scratch[1]) : values;
          kernels_.combine(pass_.operation, values, right, count, scratch[0]);
          values = scratch[0];
        }
        finish(values, row, column, count, [&](int i) { return exact_map(values[i], row, column + i); });
      }
    });
  }

  void normalise() const {
    share(rows_, 4 * rows_ * columns_, [&](Index first, Index end) {
      std::vector<float> result(columns_ + kSpareValues);
      std::vector<float> squares(pass_.operation == Operation::kLrn ? result.size() + pass_.lrn.size : 0);
      const Index bytes = value_bytes(pass_.sources[0].storage);
      std::vector<float> widened(bytes < 4 ? result.size() : 0);
      for (Index row = first; row < end; ++row) {
        const float* source =
            as_floats(0, operands_.inputs[0] + row * columns_ * bytes, columns_, widened.data());
        if (pass_.operation == Operation::kLrn) {
          kernels_.lrn(source, columns_, pass_.lrn, squares.data(), result.data());
        } else {
          kernels_.softmax(source, columns_, result.data());
        }
        finish(result.data(), row, 0, columns_, [&](int i) { return result[i]; });
      }
    });
  }

  void pool() const {
    const Axis &y = pass_.y, &x = pass_.x;
    const Storage storage = pass_.sources[0].storage;
    const bool maximum = pass_.operation == Operation::kMaxPool;
    const auto fold = (maximum ? kernels_.maximum : kernels_.mean)[static_cast<int>(storage)];
    const Index pixel_bytes = columns_ * value_bytes(storage);
    const Index reads = rows_ * y.outputs * x.outputs * y.kernel * x.kernel * pixel_bytes / 4;
    share(rows_ * y.outputs, reads, [&](Index first, Index end) {
      const Index room = pass_.output == Output::kSums ? 0 : columns_ + kSpareValues;
      std::vector<float> pooled(room), widened(room);
      for (Index row = first; row < end; ++row) {
        const TapRange down = taps_inside(y, row % y.outputs);
        const Index top = row / y.outputs * y.size + y.source(row % y.outputs, down.first);
        for (Index column = 0; column < x.outputs; ++column) {
          const TapRange across = taps_inside(x, column);
          const Index taps = pass_.counts_padding ? y.kernel * x.kernel : down.count() * across.count();
          const Patch patch{
              operands_.inputs[0] + (top * x.size + x.source(column, across.first)) * pixel_bytes,
              {down.count(), y.dilation * x.size * pixel_bytes},
              {across.count(), x.dilation * pixel_bytes},
              maximum ? 1 : 1.0f / taps};
          const Index pixel = row * x.outputs + column;
          if (pass_.output == Output::kSums) {
            fold(patch, columns_, operands_.output + pixel * pixel_bytes);
            continue;
          }
          auto* bytes = reinterpret_cast<Byte*>(pooled.data());
          fold(patch, columns_, bytes);
          const float* values = maximum ? as_floats(0, bytes, columns_, widened.data()) : pooled.data();
          finish(values, pixel, 0, columns_, [&](int i) {
            return storage == Storage::kInt8 ? std::rint(1.0 * values[i] * taps) / taps : values[i];
          });
        }
      }
    });
  }

  void concatenate() const {
    const Index bytes = value_bytes(pass_.sources[0].storage);
    share(rows_, rows_ * columns_ * bytes / 4, [&](Index first, Index end) {
      Byte* target = operands_.output + first * columns_ * bytes;
      for (Index row = first; row < end; ++row) {
        for (std::size_t i = 0; i < pass_.sources.size(); ++i) {
          const Index width = pass_.sources[i].strides[0] * bytes;
          std::memcpy(target, operands_.inputs[i] + row * width, width);
          target += width;
        }
      }
    });
  }

  // The last two axes go in blocks, so that a transposition uses all of each cache line that it touches.
  template <class Value>
  void copy() const {
    constexpr Index kBlockRows = 256;
    constexpr Index kBlockColumns = 8;  // more lines than a cache has ways could evict each other
    const std::vector<Index>& strides = pass_.sources[0].strides;
    const Index height = pass_.shape.end()[-2], down = strides.end()[-2], across = strides.back();
    const Index blocks = divide_up(height, kBlockRows);
    share(rows_ / height * blocks, 4 * rows_ * columns_, [&, columns = columns_](Index first, Index end) {
      for (Index i = first; i < end; ++i) {
        const Index row = i / blocks * height + i % blocks * kBlockRows;
        const Index rows = std::min(kBlockRows, height - i % blocks * kBlockRows);
        const Value* source = reinterpret_cast<const Value*>(operands_.inputs[0]) + offset(0, row);
        Value* target = reinterpret_cast<Value*>(operands_.output) + row * columns;
        if (across == 1) {
          for (Index r = 0; r < rows; ++r) {
            std::copy_n(source + r * down, columns, target + r * columns);
          }
          continue;
        }
        for (Index start = 0; start < columns; start += kBlockColumns) {
          const Index stop = std::min(start + kBlockColumns, columns);
          for (Index r = 0; r < rows; ++r) {
            for (Index column = start; column < stop; ++column) {
              target[r * columns + column] = source[r * down + column * across];
            }
          }
        }
      }
    });
  }

 private:
  // Calls work(first, end) on equal shares of `items`.
  template <class Work>
  void share(Index items, Index values, const Work& work) const {
    const Index parts =
        std::min<Index>(items, machine_.useful_threads(1.0 * values / kValuesPerMultiplication));
    machine_.pool->run(
        parts, [&](Index i) { work(share_start(items, parts, i), share_start(items, parts, i + 1)); });
  }

  // Of a source's values for one row of the output.
  Index offset(int source, Index row) const {
    const std::vector<Index>& strides = pass_.sources[source].strides;
    Index at = 0;
    for (Index axis = pass_.shape.size() - 2; axis > 0; row /= pass_.shape[axis--]) {
      at += row % pass_.shape[axis] * strides[axis];
    }
    return at + row * strides[0];
  }

  // Gives values of a source's type in 32 bits: where they lie, or else widened in `scratch`.
  const float* as_floats(int index, const Byte* values, Index count, float* scratch) const {
    const Source& source = pass_.sources[index];
    if (value_bytes(source.storage) == 4) return reinterpret_cast<const float*>(values);
    kernels_.widen[static_cast<int>(source.storage)](values, count, source.zero, source.step, scratch);
    return scratch;
  }

  // The same for a part of one row of the output, which the source may be broadcast to.
  const float* read(int index, Index row, Index column, Index count, float* scratch) const {
    const Source& source = pass_.sources[index];
    const bool repeats = source.strides.back() == 0;
    const Byte* at =
        operands_.inputs[index] + (offset(index, row) + (repeats ? 0 : column)) * value_bytes(source.storage);
    const float* values = as_floats(index, at, repeats ? 1 : count, scratch);
    if (!repeats) return values;
    std::fill_n(scratch, count, float{*values});
    return scratch;
  }

  // What fp32 gave as `rounded`, worked out again where the operation is one that quantized networks use.
  double exact_map(float rounded, Index row, Index column) const {
    const auto operand = [&](int index) -> double {
      const Source& source = pass_.sources[index];
      const Index at = offset(index, row) + column * source.strides.back();
      const Byte* input = operands_.inputs[index];
      if (source.storage == Storage::kInt32) return reinterpret_cast<const std::int32_t*>(input)[at];
      if (source.storage == Storage::kInt8)
        return (static_cast<std::int8_t>(input[at]) - source.zero) * source.step;
      float widened[kSpareValues];
      return *as_floats(index, input + at * value_bytes(source.storage), 1, widened);
    };
    switch (pass_.operation) {
      case Operation::kIdentity:
        return operand(0);
      case Operation::kAdd:
        return operand(0) + operand(1);
      case Operation::kSub:
        return operand(0) - operand(1);
      case Operation::kMul:
        return operand(0) * operand(1);
      default:
        return rounded;
    }
  }

  // `precise(i)` is values[i] in double precision.
  template <class Precise>
  void finish(const float* values, Index row, Index column, Index count, const Precise& precise) const {
    const Index at = row * columns_ + column;
    const auto exact = [&](int, int i) {
      const double* scale = operands_.exact + column + i;
      const auto* residual = reinterpret_cast<const float*>(operands_.residual);
      return precise(i) * scale[0] + scale[columns_] + (residual ? residual[at + i] : 0);
    };
    machine_.kernels.finish[static_cast<int>(pass_.output)](
        {pass_.sources[0].storage == Storage::kInt32, reinterpret_cast<const Byte*>(values), 0, 1,
         static_cast<int>(count), advanced(operands_.scale, column), advanced(operands_.bias, column),
         advanced(operands_.residual, at * residual_bytes(pass_.output)), pass_.low, pass_.high,
         operands_.output + at * output_bytes(pass_.output), kInOrder.data(), columns_,
         operands_.exact ? exact_from(exact) : Exact{}, pass_.activation, operands_.coefficients,
         advanced(operands_.slopes, column), operands_.table});
  }

  const Machine& machine_;
  const RowKernels& kernels_;
  const Pass& pass_;
  const PassOperands& operands_;
  Index columns_, rows_;
};

}  // namespace

void run_pass(const Machine& machine, const Pass& pass, const PassOperands& operands) {
  const Runner runner(machine, pass, operands);
  switch (pass.operation) {
    case Operation::kSoftmax:
    case Operation::kLrn:
      return runner.normalise();
    case Operation::kMaxPool:
    case Operation::kAveragePool:
      return runner.pool();
    case Operation::kConcat:
      return runner.concatenate();
    case Operation::kCopy:
      switch (value_bytes(pass.sources[0].storage)) {
        case 1:
          return runner.copy<Byte>();
        case 2:
          return runner.copy<std::uint16_t>();
        default:
          return runner.copy<std::uint32_t>();
      }
    default:
      return runner.map();
  }
}

}  // namespace tierbench
