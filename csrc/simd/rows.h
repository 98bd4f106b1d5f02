// How the kernels of layers without weights read, write and fold a row of values.
#pragma once

#include "pass_kernels.h"
#include "simd/targets.h"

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
  const auto last = load_first<Vector<Byte, kLanes>>(source, count);
  return Extend::bytes(reinterpret_cast<const Byte*>(&last));
}

// After a lambda's parameters, so that a constant count reaches its body.
#define TIERBENCH_LAMBDA __attribute__((always_inline))

// A reader gives `count` values of row r as floats. The other lanes hold anything finite.
template <class Type>
struct FloatReader {
  RowSource source;
  TIERBENCH_INLINE F32 operator()(Index r, Index at, Index count) const {
    return read_first<Type>(source.data + r * source.stride + at * Type::kBytes, count);
  }
};
using Fp32Reader = FloatReader<ToFp32>;

template <class Extend>
struct ByteReader {
  RowSource source;
  TIERBENCH_INLINE F32 operator()(Index r, Index at, Index count) const {
    const I32 codes = bytes_first<Extend>(source.data + r * source.stride + at, count);
    return __builtin_convertvector(codes - source.zero, F32) * source.step;
  }
};

TIERBENCH_INLINE const float* float_row(const RowSource& source, Index r) {
  return reinterpret_cast<const float*>(source.data + r * source.stride);
}

// Fills the target with value(r, at, count). It is a copy, which no store can be changing.
template <class Value>
TIERBENCH_INLINE void write_rows(const RowTarget target, Value value) {
  const F32 low = splat(target.low), high = splat(target.high);
  for (Index r = 0; r < target.rows; ++r) {
    each_vector(target.columns, [&](Index at, Index count) TIERBENCH_LAMBDA {
      store_first(target.data + r * target.stride + at, clip(value(r, at, count), low, high), 4 * count);
    });
  }
}

// Replaces the lanes from `count` on.
TIERBENCH_INLINE F32 first_lanes(F32 value, Index count, float otherwise) {
  constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (count == kLanes) return value;
  return load<I32>(kNumbers) < static_cast<int>(count) ? value : splat(otherwise);
}

struct Sum {
  static constexpr float kNeutral = 0;
  template <class V>
  static TIERBENCH_INLINE V join(V a, V b) {
    return a + b;
  }
};

struct Greatest {
  static constexpr float kNeutral = -__builtin_inff();
  template <class V>
  static TIERBENCH_INLINE V join(V a, V b) {
    return a < b ? b : a;
  }
};

template <class Fold, int kCount = kLanes>
TIERBENCH_INLINE float fold_lanes(Vector<float, kCount> value) {
  if constexpr (kCount == 4) {
    return Fold::join(Fold::join(value[0], value[2]), Fold::join(value[1], value[3]));
  } else {
    Vector<float, kCount / 2> halves[2];
    __builtin_memcpy(halves, &value, sizeof value);
    return fold_lanes<Fold, kCount / 2>(Fold::join(halves[0], halves[1]));
  }
}

// Folds value(at, count) over a row. A vocabulary is too long for one chain of float additions, so its pieces
// are joined in double precision.
template <class Fold, class Value>
TIERBENCH_INLINE float fold_row(Index values, Value value) {
  constexpr Index kPiece = 128 * kLanes;
  double total = Fold::kNeutral;
  for (Index at = 0; at < values;) {
    const Index end = least(values, at + kPiece);
    F32 even = splat(Fold::kNeutral), odd = even;
    for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
      even = Fold::join(even, value(at, kLanes));
      odd = Fold::join(odd, value(at + kLanes, kLanes));
    }
    each_vector(end - at, [&](Index rest, Index count) TIERBENCH_LAMBDA {
      even = Fold::join(even, first_lanes(value(at + rest, count), count, Fold::kNeutral));
    });
    total = Fold::join(total, double{fold_lanes<Fold>(Fold::join(even, odd))});
    at = end;
  }
  return total;
}

}  // namespace
}  // namespace tierbench
