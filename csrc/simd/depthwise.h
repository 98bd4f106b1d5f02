// Depthwise convolution with 3, 5 or 7 taps across, at stride 1 or 2.
//
// A block is one vector of channels at a few neighbouring pixels, with a sum for each. A row of taps keeps
// its weights in registers and loads each input once, for all the pixels that use it.
//
// A Method gives the arithmetic:
//   Sum, kPixels                  the type of a sum, and the widths of the blocks
//   position(pixel)               where in a row of input a pixel lies
//   row_vectors(taps, stride)     the weights of a row of taps
//   start, add_row, store_sums    the three steps of a block
#pragma once

#include "simd/floats.h"

namespace tierbench {
namespace {

// Where a vector's channels start. The last overlaps the one before it, so that all are whole.
TIERBENCH_INLINE Index first_channel(Index vector, Index channels) {
  return least(vector * kLanes, channels - kLanes);
}

// How many of a block's input pixels, at either end, are zero padding that must not be read.
struct Margins {
  Index left, right;
};

// With 16 registers, 8 sums, 7 weights and an input are all that fit. Integers are exact, as 49 x 2^14 is
// less than 2^24.
struct SlidingFloats {
  using Sum = F32;
  static constexpr int kPixels[kDepthwiseWidths] = {4, 7, 8, kRegisters > 16 ? 14 : 8};

  static TIERBENCH_INLINE Index position(Index pixel) { return pixel; }
  static constexpr int row_vectors(int taps, int) { return taps; }

  // Without a scale the bias is the start of the sum, which saves an addition.
  static TIERBENCH_INLINE F32 start(const DepthwiseRow& job, const Byte*, Index channel) {
    return job.fused.bias && !job.fused.scale ? load<F32>(job.fused.bias + channel) : F32{};
  }

  template <int kTaps, int kStride, int kCount>
  static TIERBENCH_INLINE void add_row(F32 (&sums)[kCount], const Byte* input, Index pitch, Margins margins,
                                       const Byte* weights) {
    constexpr int kInputs = (kCount - 1) * kStride + kTaps;
    F32 taps[kTaps];
    TIERBENCH_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      taps[t] = pinned(load<F32>(weights + t * kVectorBytes));
    }
    std::uintptr_t at = reinterpret_cast<std::uintptr_t>(input) - margins.left * pitch;
    const auto add_input = [&](int x) __attribute__((always_inline)) {
      // Hidden, or the compiler may make a copy of the loop for each pair of margins.
      if (x < kTaps / 2 && x < hidden(margins.left)) return;
      if (kInputs - 1 - x < kTaps / 2 && kInputs - 1 - x < hidden(margins.right)) return;
      const F32 value = load<F32>(reinterpret_cast<const Byte*>(at));
      TIERBENCH_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        const int pixel = (x - t) / kStride;
        if (x >= t && (x - t) % kStride == 0 && pixel < kCount)
          sums[pixel] = multiply_add(sums[pixel], value, taps[t]);
      }
      order_loads();
    };
    add_input(0);  // apart, since the longest row has one more than a loop is unrolled
    TIERBENCH_UNROLL
    for (int x = 1; x < kInputs; ++x) {
      at = hidden(at + pitch);
      add_input(x);
    }
  }

  template <class Write>
  static TIERBENCH_INLINE void store_sums(const DepthwiseRow& job, Index channel, Write write) {
    if (job.integer) return write([](F32 sum) { return __builtin_convertvector(sum, I32); });
    if (!job.fused.active) return write([](F32 sum) { return sum; });
    const F32 low = splat(job.fused.low);
    const F32 high = splat(job.fused.high);
    if (!job.fused.scale) return write([&](F32 sum) { return clip(sum, low, high); });
    const F32 scale = load<F32>(job.fused.scale + channel);
    const F32 bias = job.fused.bias ? load<F32>(job.fused.bias + channel) : F32{};
    write([&](F32 sum) { return clip(sum * scale + bias, low, high); });
  }
};

template <class Method, int kTaps, int kStride, int kPixels>
void depthwise_row(const DepthwiseRow& job) {
  constexpr int kRowBytes = Method::row_vectors(kTaps, kStride) * kVectorBytes;
  constexpr int kInputs = (kPixels - 1) * kStride + kTaps;
  const Index pitch = job.pitch;
  for (Index next = 0; next < job.pixels; next += kPixels) {
    const Index pixel = least(next, job.pixels - kPixels);
    const Index x = job.first_input + pixel * kStride;
    const Margins margins{-least(x, 0), x + kInputs - job.inputs};
    const Index block_offset = Method::position(x + margins.left) * pitch;
    Byte* const block_out = job.out + pixel * job.out_stride;
    const Byte* vector_weights = job.weights;
    for (Index vector = 0; vector * kLanes < job.channels; ++vector, vector_weights += job.weight_stride) {
      const Index channel = first_channel(vector, job.channels);
      const Index offset = block_offset + 4 * channel;
      const auto start = Method::start(job, vector_weights, channel);
      typename Method::Sum sums[kPixels];
      TIERBENCH_UNROLL
      for (int p = 0; p < kPixels; ++p) {
        sums[p] = pinned(start);
      }
      const Byte* weights = vector_weights;
      const Byte* const* row = job.rows;
      const Byte* const* const rows_end = row + job.row_count;
      do {
        Method::template add_row<kTaps, kStride>(sums, *row + offset, pitch, margins, weights);
        weights += kRowBytes;
        hand_over(sums);  // after the loop, it would leave GCC copying sums in every row
      } while (++row != rows_end);

      const Index out_stride = job.out_stride;
      Method::store_sums(job, channel, [&](auto result) __attribute__((always_inline)) {
        Byte* out = block_out + 4 * channel;
        TIERBENCH_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          if (p > 0) out = hidden(out + out_stride);
          store(out, result(sums[p]));
        }
      });
    }
  }
}

// The layouts of SlidingFloats: inputs and weights are widened, a vector for each pixel or tap.
template <class Source>
struct WidenedRows {
  using Value = typename Source::Value;

  static void stage(const DepthwiseStage& original) {
    const DepthwiseStage job = original;  // or each store through a byte pointer might have changed it
    const F32 padding = splat(job.pad_value);
    for (Index x = 0; x < job.pixels; ++x) {
      Byte* target = job.target + x * job.pitch;
      if (x < job.first_inside || x >= job.end_inside) {
        for (Index vector = 0; vector * kLanes < job.channels; ++vector) {
          store(target + vector * kVectorBytes, padding);
        }
        continue;
      }
      const Byte* source = job.source + (x - job.first_inside) * job.source_stride;
      for (Index vector = 0; vector * kLanes < job.channels; ++vector) {
        const Index channel = first_channel(vector, job.channels);
        store(target + 4 * channel, Source::widen(source + channel * sizeof(Value)));
      }
    }
  }

  static void pack(const Byte* source, Index tap_stride, int rows, int taps, int, Byte* target) {
    for (int i = 0; i < rows * taps; ++i) {
      store(target + i * kVectorBytes, Source::widen(source + i * tap_stride));
    }
  }
  static Index weight_bytes(int rows, int taps, int) { return rows * taps * kVectorBytes; }
};

template <class Method, int kIndex = 0>
void add_depthwise_rows(DepthwiseKernel& kernel) {
  constexpr int kWidth = kIndex % kDepthwiseWidths;
  constexpr int kStride = kIndex / kDepthwiseWidths % 2 + 1;
  constexpr int kTaps = kIndex / kDepthwiseWidths / 2 * 2 + 3;
  if constexpr (kTaps <= kMaxDepthwiseTaps) {
    kernel.pixels[kWidth] = Method::kPixels[kWidth];
    kernel.row[kTaps / 2 - 1][kStride - 1][kWidth] =
        depthwise_row<Method, kTaps, kStride, Method::kPixels[kWidth]>;
    add_depthwise_rows<Method, kIndex + 1>(kernel);
  }
}

template <class Method, class Rows>
DepthwiseKernel describe_depthwise() {
  DepthwiseKernel kernel{};
  kernel.stage = Rows::stage;
  kernel.pack = Rows::pack;
  kernel.weight_bytes = Rows::weight_bytes;
  add_depthwise_rows<Method>(kernel);
  return kernel;
}

}  // namespace
}  // namespace tierbench
