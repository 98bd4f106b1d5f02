// The epilogue, applied to a tile of sums while it is still in L1.
#pragma once

#include "pass_kernels.h"
#include "simd/activate.h"

namespace tierbench {
namespace {

// Saturating the limits beforehand saves clipping each value twice.
template <Output kOutput>
TIERBENCH_INLINE F32 saturated(float limit) {
  if constexpr (kOutput == Output::kInt8) return clip(splat(limit), splat(-128), splat(127));
  if constexpr (kOutput == Output::kTernary) return clip(splat(limit), splat(-1), splat(1));
  return splat(limit);
}

// Off a tie by less than double precision's own errors is on it.
__attribute__((noinline, cold, unused)) void settle(const Finish& job, int row, int first, int columns,
                                                    unsigned lanes) {
  for (int column = first; column < first + columns; ++column, lanes >>= 1) {
    if (!(lanes & 1)) continue;
    const double exact = job.exact.value(job.exact.context, row, column);
    const double low = job.low < -128 ? -128 : job.low;
    const double high = job.high > 127 ? 127 : job.high;
    const double value = exact < low ? low : (exact > high ? high : exact);
    job.out[job.out_rows[row] * job.row_length + column] =
        static_cast<int>(__builtin_rint(__builtin_rint(value * 0x1p32) * 0x1p-32));
  }
}

// kVectors of columns, down all rows. `columns`, those of each vector, is a constant unless it is the last.
template <class Target, bool kExact, int kVectors>
TIERBENCH_INLINE void finish_columns(const Finish& job, F32 low, F32 high, int first, int columns) {
  F32 scale[kVectors];
  F32 bias[kVectors];
  TIERBENCH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    scale[v] = job.scale ? load_first<F32>(job.scale + first + v * kLanes, 4 * columns) : splat(1);
    bias[v] = job.bias ? load_first<F32>(job.bias + first + v * kLanes, 4 * columns) : F32{};
  }
  // Each of the four roundings before the last is relative to a term of at most the bias and 128, or with a
  // residual a few hundred.
  F32 largest{};
  TIERBENCH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    largest = largest < magnitude(bias[v]) ? magnitude(bias[v]) : largest;
  }
  [[maybe_unused]] const I32 sure =
      I32(0.5f - (job.residual ? (largest + 512) * 0x1p-21f : (largest + 129) * 0x1.4p-22f));
  // Copies, since a store through a byte pointer could otherwise be changing the job.
  const bool integer_sums = job.integer_sums;
  const int rows = job.rows;
  const Index sums_stride = job.sums_stride, row_length = job.row_length;
  const Byte* sums = job.sums + 4 * first;
  const Byte* const residual = job.residual;
  Byte* const out = job.out;
  const Index* const out_rows = job.out_rows;
  for (int r = 0; r < rows; ++r, sums += sums_stride) {
    const Index at = out_rows[r] * row_length + first;
    F32 values[kVectors];
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const I32 sum = load<I32>(sums + v * kVectorBytes);
      values[v] = (integer_sums ? __builtin_convertvector(sum, F32) : F32(sum)) * scale[v] + bias[v];
    }
    if (residual) {
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] += read_first<Target>(residual + (at + v * kLanes) * Target::kFloatBytes, columns);
      }
    }
    F32 off[kVectors];  // from the nearest whole number
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 value = clip(values[v], low, high);
      store_first(out + (at + v * kLanes) * Target::kBytes, Target::narrow(value), columns * Target::kBytes);
      off[v] = magnitude(value - ((value + kRounder) - kRounder));
    }
    if constexpr (kExact) {
      I32 farthest = I32(off[0]);
      TIERBENCH_UNROLL
      for (int v = 1; v < kVectors; ++v) {
        farthest = farthest < I32(off[v]) ? I32(off[v]) : farthest;
      }
      if (__builtin_expect(Target::below(sure, farthest), 0)) {
        TIERBENCH_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (const unsigned near = Target::below(sure, I32(off[v])))
            settle(job, r, first + v * kLanes, columns, near);
        }
      }
    }
  }
}

// Goes through the columns a full tile's vectors at a time, then two, which is a matrix unit's tile, then
// one.
template <class Target, bool kExact = false>
void finish_plain(const Finish& job) {
  if constexpr (Target::kOutput == Output::kInt8 && !kExact) {
    if (job.exact.value) return finish_plain<Target, true>(job);
  }
  const F32 low = saturated<Target::kOutput>(job.low);
  const F32 high = saturated<Target::kOutput>(job.high);
  const int columns = job.columns;
  int first = 0;
  for (; kRegisters > 16 && first + 4 * kLanes <= columns; first += 4 * kLanes) {
    finish_columns<Target, kExact, 4>(job, low, high, first, kLanes);
  }
  for (; first + 2 * kLanes <= columns; first += 2 * kLanes) {
    finish_columns<Target, kExact, 2>(job, low, high, first, kLanes);
  }
  if (first + kLanes <= columns) {
    finish_columns<Target, kExact, 1>(job, low, high, first, kLanes);
    first += kLanes;
  }
  if (first < columns) finish_columns<Target, kExact, 1>(job, low, high, first, columns % kLanes);
}

// Activates a few rows at a time into scratch, from where the rest of the epilogue takes them.
template <class Target>
void finish_activated(const Finish& job) {
  const bool clips = job.low > -__builtin_inff() || job.high < __builtin_inff();
  if (Target::kOutput == Output::kFloat && !job.residual && !clips) {
    return activate(job, {reinterpret_cast<float*>(job.out), job.out_rows, job.row_length});
  }
  constexpr int kScratchValues = 2048;
  alignas(kCacheLine) float scratch[kScratchValues];
  for (int column = 0; column < job.columns; column += kScratchValues) {
    const auto from_column = [&](const float* values) { return values ? values + column : nullptr; };
    Finish part = job;
    part.columns = least(job.columns - column, kScratchValues);
    part.scale = from_column(job.scale);
    part.bias = from_column(job.bias);
    part.slopes = from_column(job.slopes);
    part.weight_zeros = from_column(job.weight_zeros);
    const int width = (part.columns + kLanes - 1) / kLanes * kLanes;
    for (int row = 0; row < job.rows; row += part.rows) {
      part.rows = least(job.rows - row, kScratchValues / width);
      part.sums = job.sums + row * job.sums_stride + 4 * column;
      part.out_rows = job.out_rows + row;
      activate(part, {scratch, nullptr, width});
      Finish rest = part;
      rest.integer_sums = false;
      rest.sums = reinterpret_cast<const Byte*>(scratch);
      rest.sums_stride = 4 * width;
      rest.scale = rest.bias = nullptr;
      rest.residual = job.residual ? job.residual + column * Target::kFloatBytes : nullptr;
      rest.out = job.out + column * Target::kBytes;
      rest.exact = {};
      finish_plain<Target>(rest);
    }
  }
}

template <class Extend>
void translate_outputs(const Finish job) {
  const auto translate = Extend::translator(job.table);
  for (int r = 0; r < job.rows; ++r) {
    Byte* row = job.out + job.out_rows[r] * job.row_length;
    for (int at = 0; at < job.columns; at += kVectorBytes) {
      store_first(row + at, translate(load_first<U8>(row + at, job.columns - at)), job.columns - at);
    }
  }
}

template <class Target>
void finish(const Finish& job) {
  const bool activates = job.activation != Activation::kNone || job.weight_zeros;
  activates ? finish_activated<Target>(job) : finish_plain<Target>(job);
  if constexpr (Target::kOutput == Output::kInt8) {
    if (job.table) translate_outputs<typename Target::Intrinsics>(job);
  }
}

__attribute__((unused)) void copy_sums(const Finish& original) {
  const Finish job = original;  // or each store through a byte pointer might have changed it
  for (int r = 0; r < job.rows; ++r) {
    for (int first = 0; first < job.columns; first += kLanes) {
      store_first(job.out + 4 * (job.out_rows[r] * job.row_length + first),
                  load<I32>(job.sums + r * job.sums_stride + 4 * first), 4 * (job.columns - first));
    }
  }
}

template <class... Targets>
void add_finishes(PassKernels& set) {
  ((set.finish[static_cast<int>(Targets::kOutput)] = finish<Targets>), ...);
}

}  // namespace
}  // namespace tierbench
