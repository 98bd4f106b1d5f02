// The arithmetic of layers without weights, over one row of channels at a time.
#pragma once

#include "simd/finish.h"

namespace tierbench {
namespace {

// Calls visit(at, count) for each vector of a row. Only the last call's count is not a constant.
template <int kStep = kLanes, class Visit>
TIERBENCH_INLINE void each_vector(Index values, Visit visit) {
  Index at = 0;
  for (; at + kStep <= values; at += kStep) {
    visit(at, kStep);
  }
  if (at < values) visit(at, values % kStep);
}

template <class Extend>
TIERBENCH_INLINE I32 bytes_first(const Byte* source, Index count) {
  if (count == kLanes) return Extend::bytes(source);
  Byte last[kLanes] = {};
  __builtin_memcpy(last, source, count);
  return Extend::bytes(last);
}

template <class Extend>
void widen_row(const Byte* source, Index values, int zero, float step, float* target) {
  each_vector(values, [&](Index at, Index count) __attribute__((always_inline)) {
    store(target + at, __builtin_convertvector(bytes_first<Extend>(source + at, count) - zero, F32) * step);
  });
}

template <class Type>
void widen_halves(const Byte* source, Index values, int, float, float* target) {
  each_vector(values, [&](Index at, Index count) __attribute__((always_inline)) {
    store(target + at, read_first<Type>(source + 2 * at, count));
  });
}

// 2^n x e^r, with |r| at most ln(2) / 2, where seven terms of the series leave 1.2e-7. Flushes to zero.
TIERBENCH_INLINE F32 exponential(F32 x) {
  const F32 held = clip(x, splat(-87), splat(88));
  const F32 shifted = held * 1.44269504f + kRounder;
  const F32 n = shifted - kRounder;
  const F32 r = held - n * 0.693359375f + n * 2.12194440e-4f;
  F32 series = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  for (float term : kTerms) {
    series = series * r + term;
  }
  return x < -87 ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

void combine_rows(Operation operation, const float* left, const float* right, Index values, float* target) {
  const auto apply = [&](auto function) __attribute__((always_inline)) {
    each_vector(values, [&](Index at, Index count) __attribute__((always_inline)) {
      store(target + at,
            function(load_first<F32>(left + at, 4 * count), load_first<F32>(right + at, 4 * count)));
    });
  };
  switch (operation) {
    case Operation::kAdd:
      return apply([](F32 a, F32 b) { return a + b; });
    case Operation::kSub:
      return apply([](F32 a, F32 b) { return a - b; });
    case Operation::kMul:
      return apply([](F32 a, F32 b) { return a * b; });
    case Operation::kDiv:
      return apply([](F32 a, F32 b) { return a / b; });
    case Operation::kMax:
      return apply([](F32 a, F32 b) { return a < b ? b : a; });
    case Operation::kMin:
      return apply([](F32 a, F32 b) { return b < a ? b : a; });
    case Operation::kSigmoid:
      return apply([](F32 a, F32) { return 1 / (1 + exponential(-clip(a, splat(-80), splat(80)))); });
    case Operation::kTanh:
      return apply([](F32 a, F32) { return 1 - 2 / (1 + exponential(2 * clip(a, splat(-20), splat(20)))); });
    default:
      return apply([](F32 a, F32) { return a; });
  }
}

void softmax_row(const float* source, Index values, float* target) {
  const Index whole = values / kLanes * kLanes;
  F32 highest = splat(source[0]);
  for (Index at = 0; at < whole; at += kLanes) {
    const F32 value = load<F32>(source + at);
    highest = highest < value ? value : highest;
  }
  float top = source[0];
  for (Index i = 0; i < kLanes + values - whole; ++i) {
    const float value = i < kLanes ? highest[i] : source[whole + i - kLanes];
    top = top < value ? value : top;
  }
  each_vector(values, [&](Index at, Index count) __attribute__((always_inline)) {
    store(target + at, exponential(load_first<F32>(source + at, 4 * count) - top));
  });

  double total = 0;  // a vocabulary is too long for one chain of float additions
  for (Index start = 0; start < values; start += 64 * kLanes) {
    F32 sums{};
    each_vector(least(values - start, 64 * kLanes),
                [&](Index at, Index count) __attribute__((always_inline)) {
                  sums += load_first<F32>(target + start + at, 4 * count);
                });
    for (int i = 0; i < kLanes; ++i) {
      total += sums[i];
    }
  }
  const float share = 1 / total;
  for (Index at = 0; at < values; at += kLanes) {
    store(target + at, load<F32>(target + at) * share);
  }
}

// `squares` has room for the row and its window, and starts with (size - 1) / 2 zeros.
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
void pool_pixel(const Patch& patch, Index values, Byte* target) {
  Index done = 0;
  for (; done + 4 * Fold::kValues <= values; done += 4 * Fold::kValues) {
    pool_channels<Fold, 4>(patch, done, Fold::kValues, target);
  }
  each_vector<Fold::kValues>(values - done, [&](Index at, Index count) __attribute__((always_inline)) {
    pool_channels<Fold, 1>(patch, done + at, count, target);
  });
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

template <class Extend>
RowKernels row_kernels() {
  return {{nullptr, widen_halves<ToFp16<Extend>>, widen_halves<ToBf16<Extend>>, widen_row<Extend>},
          combine_rows,
          softmax_row,
          lrn_row,
          {pool_pixel<Maximum<float>>, pool_pixel<HalfMaximum>, pool_pixel<HalfMaximum>,
           pool_pixel<Maximum<std::int8_t>>, pool_pixel<PackedMaximum>},
          {pool_pixel<FloatMean<ToFp32>>, pool_pixel<FloatMean<ToFp16<Extend>>>,
           pool_pixel<FloatMean<ToBf16<Extend>>>, pool_pixel<ByteMean<Extend>>}};
}

}  // namespace
}  // namespace tierbench
