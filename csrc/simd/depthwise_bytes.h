// Depthwise int8 convolution by byte dot products along a row, in depthwise.h's loops.
//
// Staged position j holds, in each lane, one channel of the input pixels 2j to 2j + 3. A window that starts
// at either of the first two then takes one dot product for 3 taps, and two for 5 or 7, with its weights
// shifted to match. Inputs are staged 128 higher, as in Int8Op, and the sums start at what takes that back.
#pragma once

#include "simd/lanewise.h"

namespace tierbench {
namespace {

// `Dot` also gives interleave<kBytes>(a, b, both), which alternates values of that size within each 16 bytes:
// both[0] takes the lower halves, and both[1] the upper.
template <class Dot>
struct SlidingBytes {
  using Sum = U32;
  // All are even, so that each block starts at a position. A row has at most 4 vectors of weights.
  static constexpr int kPixels[kDepthwiseWidths] = {4, 8, 10, kRegisters > 16 ? 14 : 10};

  static constexpr int words(int taps) { return taps / 4 + 1; }
  static constexpr int row_vectors(int taps, int stride) { return 2 / stride * words(taps); }
  static TIERBENCH_INLINE Index position(Index pixel) { return pixel >> 1; }

  static TIERBENCH_INLINE U32 start(const DepthwiseRow& job, const Byte* weights, Index) {
    return load<U32>(weights + job.weight_stride - kVectorBytes);
  }

  template <int kTaps, int kStride, int kCount>
  static TIERBENCH_INLINE void add_row(U32 (&sums)[kCount], const Byte* input, Index pitch, Margins,
                                       const Byte* weights) {
    constexpr int kShifts = 2 / kStride;
    constexpr int kWords = words(kTaps);
    constexpr int kStarts = kCount / kShifts;
    U32 taps[kShifts * kWords];
    TIERBENCH_UNROLL
    for (int i = 0; i < kShifts * kWords; ++i) {
      taps[i] = pinned(load<U32>(weights + i * kVectorBytes));
    }
    TIERBENCH_UNROLL
    for (int j = 0; j < kStarts + 2 * (kWords - 1); ++j) {
      if (j > 0) input = hidden(input + pitch);
      const U32 value = load<U32>(input);
      TIERBENCH_UNROLL
      for (int i = 0; i < kShifts * kWords; ++i) {
        const int start = j - 2 * (i % kWords);
        const int pixel = start * kShifts + i / kWords;
        if (start >= 0 && start < kStarts) sums[pixel] = pinned(Dot::mac(sums[pixel], value, taps[i]));
      }
      order_loads();
    }
  }

  template <class Write>
  static TIERBENCH_INLINE void store_sums(const DepthwiseRow&, Index, Write write) {
    write([](U32 sum) { return sum; });
  }

  // Up to a vector of bytes from each pixel, which makes kVectors at each position.
  template <int kVectors>
  static TIERBENCH_INLINE void stage_channels(const DepthwiseStage& job, Index channel) {
    const U32 padding = std::uint32_t(job.pad_value + 128) * 0x01010101 + U32{};
    const auto pixel = [&](Index x) __attribute__((always_inline)) {
      if (x < job.first_inside || x >= job.end_inside) return padding;
      const Byte* source = job.source + (x - job.first_inside) * job.source_stride + channel;
      const U32 bytes = load_first<U32>(source, job.source_end - source) ^ 0x80808080;
      return shuffle(bytes, [](int i) { return i % 4 * (kLanes / 4) + i / 4; });  // interleaving undoes this
    };
    U32 pairs[2];
    Dot::template interleave<1>(pixel(0), pixel(1), pairs);
    Byte* target = job.target + 4 * channel;
    // A window's last word may reach past its taps, with zero weights.
    for (Index x = 2; x < job.pixels + 2; x += 2, target += job.pitch) {
      U32 next[2];
      Dot::template interleave<1>(pixel(x), pixel(x + 1), next);
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        U32 both[2];
        Dot::template interleave<2>(pairs[v / 2], next[v / 2], both);
        store(target + v * kVectorBytes, both[v % 2]);
      }
      pairs[0] = next[0];
      pairs[1] = next[1];
    }
  }

  static void stage(const DepthwiseStage& original) {
    const DepthwiseStage job = original;  // or each store through a byte pointer might have changed it
    Index channel = 0;
    for (; job.channels - channel > 3 * kLanes; channel += 4 * kLanes) {
      stage_channels<4>(job, channel);
    }
    const Index left = job.channels - channel;
    if (left > 2 * kLanes) return stage_channels<3>(job, channel);
    if (left > kLanes) return stage_channels<2>(job, channel);
    if (left > 0) return stage_channels<1>(job, channel);
  }

  // [row][shift][word], and then the start of the sums.
  static void pack(const Byte* source, Index tap_stride, int rows, int taps, int stride, Byte* target) {
    I32 start{};
    for (int row = 0; row < rows; ++row, source += taps * tap_stride) {
      for (int shift = 0; shift < 2 / stride; ++shift, target += words(taps) * kVectorBytes) {
        U32 shifted[2] = {};
        for (int tap = 0; tap < taps; ++tap) {
          const auto bytes = load<Vector<Byte, kLanes>>(source + tap * tap_stride);
          const U32 weight = __builtin_convertvector(bytes, U32) << 24;
          shifted[(tap + shift) / 4] |= weight >> (24 - (tap + shift) % 4 * 8);
          if (shift == 0) start -= (I32(weight) >> 24) * 128;
        }
        __builtin_memcpy(target, shifted, words(taps) * kVectorBytes);
      }
    }
    store(target, start);
  }
  static Index weight_bytes(int rows, int taps, int stride) {
    return (rows * row_vectors(taps, stride) + 1) * kVectorBytes;
  }
};

}  // namespace
}  // namespace tierbench
