// Depthwise convolution, and groups of 2, 4 or 8 channels: too narrow to fill a vector from one input value.
//
// Each lane reads its own channel. With groups of G, sum d of lane i collects the products from channel i to
// channel i ^ d, so all lanes do useful work, and G - 1 shuffles at the end bring the sums to their outputs.
// Without the byte dot products of lanewise_bytes.h, integers go through fp32, which is exact for the at most
// 1024 products of 2^14 that the driver allows.
#pragma once

#include "simd/depthwise.h"

namespace tierbench {
namespace {

// Lane i of the result is lane source(i) of the value.
template <class V, class Source>
TIERBENCH_INLINE V shuffle(V value, Source source) {
#ifdef __clang__
  V shuffled;
  for (int i = 0; i < kLanes; ++i) {
    shuffled[i] = value[source(i)];
  }
  return shuffled;
#else
  I32 order;
  for (int i = 0; i < kLanes; ++i) {
    order[i] = source(i);
  }
  return __builtin_shuffle(value, order);
#endif
}

template <int kGroup, class V>
TIERBENCH_INLINE V gather_diagonals(const V* sums) {
  if constexpr (kGroup == 1) {
    return sums[0];
  } else {
    constexpr int kHalf = kGroup / 2;
    return gather_diagonals<kHalf>(sums) +
           shuffle(gather_diagonals<kHalf>(sums + kHalf), [](int i) { return i ^ kHalf; });
  }
}

template <bool kInteger>
struct FloatLanes {
  using Lane = F32;
  static constexpr int kInputBytes = kVectorBytes;

  static TIERBENCH_INLINE F32 input(const Byte* source) { return load<F32>(source); }
  static TIERBENCH_INLINE F32 mac(F32 sum, F32 input, F32 weights) {
    return multiply_add(sum, input, weights);
  }
  static TIERBENCH_INLINE auto result(F32 sum, const std::int32_t*) {
    if constexpr (kInteger) {
      return __builtin_convertvector(sum, I32);
    } else {
      return sum;
    }
  }
};

// The loops. `Lanes` gives input(kInputBytes of channels), mac(sum, input, weights) and result(sum, its
// column offsets).
template <class Lanes, int kDiagonals>
struct Strips {
  using Lane = typename Lanes::Lane;
  static constexpr int kWeightBytes = kDiagonals * kVectorBytes;
  static constexpr int kSums = kRegisters * 3 / 4;

  // One row of taps.
  template <int kPixels, int kVectors>
  static TIERBENCH_INLINE void add_taps(Lane (&sums)[kPixels][kVectors][kDiagonals], const Byte* input,
                                        Index pixel_stride, const Taps across, const Byte* weights,
                                        int step_bytes) {
    Index taps_left = across.count;
    do {
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Byte* channels = hidden(input + v * Lanes::kInputBytes);
        Lane values[kPixels];
        Lane taps[kDiagonals];
        TIERBENCH_UNROLL
        for (int i = 0; i < kPixels * kDiagonals; ++i) {
          // Whichever are fewer stay in registers, while the others pass through one more.
          const int p = kPixels < kDiagonals ? i % kPixels : i / kDiagonals;
          const int d = kPixels < kDiagonals ? i / kPixels : i % kDiagonals;
          if (p == 0) taps[d] = load<Lane>(weights + v * kWeightBytes + d * kVectorBytes);
          if (d == 0) values[p] = Lanes::input(channels + p * pixel_stride);
          sums[p][v][d] = Lanes::mac(sums[p][v][d], values[p], taps[d]);
          order_loads();
        }
      }
      input += across.bytes;
      weights += step_bytes;
    } while (--taps_left);
  }

  // As much of a strip as the registers hold.
  template <int kPixels, int kVectors>
  static TIERBENCH_INLINE void part(const Strip& strip, int first_pixel, int first_vector, int step_bytes) {
    Lane sums[kPixels][kVectors][kDiagonals] = {};
    const Byte* input = strip.input + first_pixel * strip.pixel_stride + first_vector * Lanes::kInputBytes;
    const Byte* weights = strip.weights + first_vector * kWeightBytes;
    const Index pixel_stride = strip.pixel_stride;
    const Index row_bytes = strip.down.bytes;
    const Index row_weight_bytes = strip.kernel_width * step_bytes;
    Index rows_left = strip.down.count;
    do {
      add_taps(sums, input, pixel_stride, strip.across, weights, step_bytes);
      input += row_bytes;
      weights += row_weight_bytes;
    } while (--rows_left);
    hand_over(sums);

    if constexpr (std::is_same_v<decltype(Lanes::result(Lane{}, nullptr)), F32>) {
      if (strip.fused.active) {
        F32 results[kPixels][kVectors];
        TIERBENCH_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          TIERBENCH_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            results[p][v] = gather_diagonals<kDiagonals>(sums[p][v]);
          }
        }
        const auto start = [&](int p) { return (first_pixel + p) * strip.out_stride; };
        return store_fused(strip.fused, results, strip.out, start, first_vector * kLanes);
      }
    }
    // Copies, since a store through a byte pointer could otherwise be changing the strip.
    const Index out_stride = strip.out_stride;
    const std::int32_t* offsets = strip.column_offsets + first_vector * kLanes;
    Byte* out = strip.out + first_pixel * out_stride + first_vector * kVectorBytes;
    TIERBENCH_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Lane sum = gather_diagonals<kDiagonals>(sums[p][v]);
        store(out + p * out_stride + v * kVectorBytes, Lanes::result(sum, offsets + v * kLanes));
      }
    }
  }

  // Inlined into a loop, it would have the epilogue's constants kept in registers that its sums need.
  template <int kPixels>
  __attribute__((noinline)) static void group_part(const Strip& strip, int first_pixel, int vector,
                                                   int step_bytes) {
    part<kPixels, 1>(strip, first_pixel, vector, step_bytes);
  }

  template <int kPixels, int kVectors>
  static void run(const Strip& strip) {
    constexpr int kStepBytes = kVectors * kWeightBytes;
    if constexpr (kDiagonals == 1) {
      part<kPixels, kVectors>(strip, 0, 0, kStepBytes);
    } else {
      constexpr int kPart = kSums / kDiagonals < kPixels ? kSums / kDiagonals : kPixels;
      constexpr int kRest = kPixels % kPart;
      for (int v = 0; v < kVectors; ++v) {
        for (int p = 0; p + kPart <= kPixels; p += kPart) {
          group_part<kPart>(strip, p, v, kStepBytes);
        }
        if constexpr (kRest > 0) group_part<kRest>(strip, kPixels - kRest, v, kStepBytes);
      }
    }
  }
};

// The layouts. Weights are so few that they are stored widened, a vector per tap and diagonal.
template <class Source, int kGroup>
struct LanewiseOp : FloatInputs<Source> {
  using Weight = typename Source::Value;
  static constexpr const char* kName =
      sizeof(Weight) == 4 ? TIERBENCH_ISA " fma, lanewise" : TIERBENCH_ISA " fma, lanewise, widened to fp32";
  static constexpr int kDepth = kGroup;
  static constexpr int kWeightBytes = kGroup * kVectorBytes;

  static void encode(const Weight (&block)[kGroup][kLanes], Byte* target) {
    for (int diagonal = 0; diagonal < kGroup; ++diagonal) {
      Weight lanes[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        lanes[i] = block[i % kGroup][i ^ diagonal];
      }
      store(target + diagonal * kVectorBytes, Source::widen(reinterpret_cast<const Byte*>(lanes)));
    }
  }
};

template <class Op, class Lanes>
LanewiseKernel describe_lanewise() {
  LanewiseKernel kernel{};
  describe_layouts<Op>(kernel);
  kernel.lanewise = true;
  add_tiles<Strips<Lanes, Op::kWeightBytes / kVectorBytes>, Op::kVectors>(kernel.strip);
  return kernel;
}

// A group that fills a vector is left to the ordinary kernels.
template <class Source, int kSize = 0>
void add_lanewise(LanewiseKernel (&kernels)[kLanewiseSizes]) {
  if constexpr (kSize < kLanewiseSizes && (1 << kSize) < kLanes) {
    constexpr bool kInteger = sizeof(typename Source::Value) == 1;
    kernels[kSize] = describe_lanewise<LanewiseOp<Source, 1 << kSize>, FloatLanes<kInteger>>();
    if constexpr (kSize == 0) kernels[0].depthwise = describe_depthwise<SlidingFloats, WidenedRows<Source>>();
    add_lanewise<Source, kSize + 1>(kernels);
  }
}

}  // namespace
}  // namespace tierbench
