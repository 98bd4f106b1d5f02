// Kernels that join the pixels of an image: pools, resizing and the end of a transposed convolution.
#pragma once

#include "simd/rows.h"

namespace tierbench {
namespace {

// kVectors of one pixel's channels, from `at`. A Fold reads kValues at a time, each of kBytes.
template <class Fold, int kVectors>
TIERBENCH_INLINE void pool_channels(const Patch patch, Index at, Index count, Byte* target) {
  constexpr int kStride = Fold::kValues * Fold::kBytes;
  const Byte* first = patch.input + at * Fold::kBytes;
  decltype(Fold::read(first, count)) folded[kVectors];
  TIERBENCH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    folded[v] = Fold::read(first + v * kStride, count);
  }
  for (Index y = 0; y < patch.down.count; ++y) {
    for (Index x = y == 0; x < patch.across.count; ++x) {
      const Byte* tap = first + y * patch.down.bytes + x * patch.across.bytes;
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        folded[v] = Fold::join(folded[v], Fold::read(tap + v * kStride, count));
      }
    }
  }
  TIERBENCH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    Fold::write(target, at + v * Fold::kValues, folded[v], count, patch.share);
  }
}

template <class Fold>
void pool_pixels(const Patch& first, Index values, Byte* target, Index stride) {
  Patch patch = first;
  for (Index pixel = 0; pixel < patch.pixels.count; ++pixel) {
    Byte* const out = target + pixel * stride;
    if (pixel > 0) patch.input += patch.pixels.bytes;
    Index done = 0;
    for (; done + 4 * Fold::kValues <= values; done += 4 * Fold::kValues) {
      pool_channels<Fold, 4>(patch, done, Fold::kValues, out);
    }
    each_vector<Fold::kValues>(values - done, [&](Index at, Index count) TIERBENCH_LAMBDA {
      pool_channels<Fold, 1>(patch, done + at, count, out);
    });
  }
}

template <class T, int kCount = kVectorBytes / sizeof(T)>
struct Maximum {
  using V = Vector<T, kCount>;
  static constexpr int kValues = kCount;
  static constexpr int kBytes = sizeof(T);
  static TIERBENCH_INLINE V read(const Byte* source, Index count) {
    return load_first<V>(source, count * kBytes);
  }
  static TIERBENCH_INLINE V join(V a, V b) { return a < b ? b : a; }
  static TIERBENCH_INLINE void write(Byte* target, Index at, V value, Index count, float) {
    store_first(target + at * kBytes, value, count * kBytes);
  }
};

// A packed bit says that a value is below a level, and a maximum is only if all of its taps are.
struct PackedMaximum : Maximum<std::uint32_t, 1> {
  static TIERBENCH_INLINE V join(V a, V b) { return a & b; }
};

// With a negative value's other bits inverted, fp16 and bf16 values are in the order of signed integers.
struct HalfMaximum : Maximum<std::int16_t> {
  static TIERBENCH_INLINE V ordered(V value) { return value ^ (value >> 15 & 0x7fff); }
  static TIERBENCH_INLINE V read(const Byte* source, Index count) {
    return ordered(Maximum::read(source, count));
  }
  static TIERBENCH_INLINE void write(Byte* target, Index at, V value, Index count, float share) {
    Maximum::write(target, at, ordered(value), count, share);
  }
};

template <class Type>
struct FloatMean {
  static constexpr int kValues = kLanes;
  static constexpr int kBytes = Type::kBytes;
  static constexpr auto read = read_first<Type>;
  static TIERBENCH_INLINE F32 join(F32 a, F32 b) { return a + b; }
  static TIERBENCH_INLINE void write(Byte* target, Index at, F32 sum, Index count, float share) {
    store_first(target + 4 * at, sum * share, 4 * count);
  }
};

template <class Extend>
struct ByteMean {
  static constexpr int kValues = kLanes;
  static constexpr int kBytes = 1;
  static constexpr auto read = bytes_first<Extend>;
  static TIERBENCH_INLINE I32 join(I32 a, I32 b) { return I32(U32(a) + U32(b)); }
  static TIERBENCH_INLINE void write(Byte* target, Index at, I32 sum, Index count, float share) {
    FloatMean<ToFp32>::write(target, at, __builtin_convertvector(sum, F32), count, share);
  }
};

template <class Mean, int kRows>
TIERBENCH_INLINE void add_up_some(const Byte* source, Index values, Byte* sums) {
  each_vector(values, [&](Index at, Index count) TIERBENCH_LAMBDA {
    auto sum = Mean::read(source + at * Mean::kBytes, count);
    TIERBENCH_UNROLL
    for (int r = 1; r < kRows; ++r) {
      sum = Mean::join(sum, Mean::read(source + (r * values + at) * Mean::kBytes, count));
    }
    Byte* total = sums + 4 * at;
    store_first(total, Mean::join(sum, load_first<decltype(sum)>(total, 4 * count)), 4 * count);
  });
}

template <class Mean>
void add_up_rows(const Byte* source, Index rows, Index values, Byte* sums) {
  Index r = 0;
  for (; r + 8 <= rows; r += 8) {
    add_up_some<Mean, 8>(source + r * values * Mean::kBytes, values, sums);
  }
  for (; r < rows; ++r) {
    add_up_some<Mean, 1>(source + r * values * Mean::kBytes, values, sums);
  }
}

template <class Reader, int kTaps>
void blend_taps(const Reader x, const Blend blend, RowTarget target) {
  const Index rows = target.rows;
  float* const first = target.data;
  target.rows = 1;
  for (Index r = 0; r < rows; ++r) {
    Index indices[kTaps];
    float weights[kTaps];
    for (int tap = 0; tap < kTaps; ++tap) {
      indices[tap] = blend.indices[r * kTaps + tap];
      weights[tap] = blend.weights[r * kTaps + tap];
    }
    target.data = first + r * target.stride;
    write_rows(target, [&](Index, Index at, Index count) TIERBENCH_LAMBDA {
      F32 sum = x(indices[0], at, count) * weights[0];
      TIERBENCH_UNROLL
      for (int tap = 1; tap < kTaps; ++tap) {
        sum += x(indices[tap], at, count) * weights[tap];
      }
      return sum;
    });
  }
}

template <class Reader>
void blend_rows(RowSource source, Blend blend, const RowTarget& target) {
  if (blend.taps == 1) return blend_taps<Reader, 1>({source}, blend, target);
  if (blend.taps == 2) return blend_taps<Reader, 2>({source}, blend, target);
  blend_taps<Reader, 4>({source}, blend, target);
}

template <class V>
void add_to_rows(RowSource source, const std::int32_t* excess, const RowTarget& original) {
  const RowTarget target = original;
  for (Index r = 0; r < target.rows; ++r) {
    each_vector(target.columns, [&](Index at, Index count) TIERBENCH_LAMBDA {
      float* sum = target.data + r * target.stride + at;
      V value = load_first<V>(float_row(source, r) + at, 4 * count);
      if (excess) value -= load_first<V>(excess + at, 4 * count);
      store_first(sum, load_first<V>(sum, 4 * count) + value, 4 * count);
    });
  }
}

template <class Max, class Mean, class Reader>
void add_windows_of(Storage storage, RowKernels& set) {
  const int index = static_cast<int>(storage);
  set.maximum[index] = pool_pixels<Max>;
  set.mean[index] = pool_pixels<Mean>;
  set.add_up[index] = add_up_rows<Mean>;
  set.blend[index] = blend_rows<Reader>;
}

template <class Extend>
void add_windows(RowKernels& set) {
  using Fp16 = ToFp16<Extend>;
  using Bf16 = ToBf16<Extend>;
  add_windows_of<Maximum<float>, FloatMean<ToFp32>, Fp32Reader>(Storage::kFloat, set);
  add_windows_of<HalfMaximum, FloatMean<Fp16>, FloatReader<Fp16>>(Storage::kFp16, set);
  add_windows_of<HalfMaximum, FloatMean<Bf16>, FloatReader<Bf16>>(Storage::kBf16, set);
  add_windows_of<Maximum<std::int8_t>, ByteMean<Extend>, ByteReader<Extend>>(Storage::kInt8, set);
  set.maximum[static_cast<int>(Storage::kPackedWords)] = pool_pixels<PackedMaximum>;
  set.add_to[0] = add_to_rows<F32>;
  set.add_to[1] = add_to_rows<U32>;
}

}  // namespace
}  // namespace tierbench
