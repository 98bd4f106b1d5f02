// The softmax and the packing of attention. A query is a lane, so no softmax needs horizontal work.
#pragma once

#include <type_traits>
#include <utility>

#include "attention_kernels.h"
#include "simd/functions.h"
#include "simd/registers.h"
#ifdef TIERBENCH_AVX512
#include "x86/intrinsics.h"
#endif

namespace tierbench {
namespace {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls work(Constant<count>), for a count from 1 to 4.
template <class Work>
TIERBENCH_INLINE void with_constant(int count, Work work) {
  if (count == 1) return work(Constant<1>{});
  if (count == 2) return work(Constant<2>{});
  if (count == 3) return work(Constant<3>{});
  work(Constant<4>{});
}

// Picks lanes of `a`, and from kLanes on of `b`. GCC 11 lacks Clang's form.
template <int... kPicks, class V>
TIERBENCH_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicks...);
#else
  return __builtin_shuffle(a, b, I32{kPicks...});
#endif
}

template <int kFirst, int... kLane>
TIERBENCH_INLINE U32 zip(U32 a, U32 b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kFirst + kLane / 2 + kLane % 2 * kLanes)...>(a, b);
}

template <int kParity, int... kLane>
TIERBENCH_INLINE U32 alternate(U32 a, U32 b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane / 2 * 2 + kParity + kLane % 2 * kLanes)...>(a, b);
}

template <int kDistance, int... kLane>
TIERBENCH_INLINE F32 swapped(F32 a, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(a, a);
}

constexpr std::make_integer_sequence<int, kLanes> kEachLane;

template <int kDistance = kLanes / 2>
TIERBENCH_INLINE F32 total_in_every_lane(F32 a) {
  a += swapped<kDistance>(a, kEachLane);
  if constexpr (kDistance > 1) a = total_in_every_lane<kDistance / 2>(a);
  return a;
}

// A perfect shuffle rotates the bits of each word's index by one, so log2(kLanes) swap row and column.
TIERBENCH_INLINE void transpose_square(U32 (&rows)[kLanes]) {
  TIERBENCH_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    U32 next[kLanes];
    TIERBENCH_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kEachLane);
      next[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEachLane);
    }
    TIERBENCH_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = next[i];
    }
  }
}

template <class Extend, Reading kReading>
struct Reader {
  static constexpr bool kWidens = kReading >= Reading::kWidenFp16;
  static constexpr int kSourceBytes = kReading == Reading::kWords ? 4 : (kReading == Reading::kBytes ? 1 : 2);
  static constexpr int kTargetBytes = kWidens ? 4 : kSourceBytes;

  // A value in each lane: bytes as signed integers, and halves in the low bits.
  static TIERBENCH_INLINE U32 lanes(const Byte* source) {
    if constexpr (kReading == Reading::kWords) return load<U32>(source);
    if constexpr (kReading == Reading::kHalves) return U32(Extend::bf16(source)) >> 16;
    if constexpr (kReading == Reading::kBytes) return U32(Extend::bytes(source));
    if constexpr (kReading == Reading::kWidenFp16) return U32(Extend::fp16(source));
    if constexpr (kReading == Reading::kWidenBf16) return U32(Extend::bf16(source));
  }
  static TIERBENCH_INLINE U32 lanes(const Byte* source, Index count) {
    if (count >= kLanes) return lanes(source);
    const U8 first = load_first<U8>(source, count * kSourceBytes);
    return lanes(reinterpret_cast<const Byte*>(&first));
  }
  static TIERBENCH_INLINE F32 floats(const Byte* source, Index count, int zero) {
    const U32 bits = lanes(source, count);
    return kReading == Reading::kBytes ? __builtin_convertvector(I32(bits) - zero, F32) : F32(bits);
  }
};

template <class Read>
void copy_rows(const Move& original) {
  const Move job = original;  // or each store through a byte pointer might have changed it
  for (Index r = 0; r < job.rows; ++r) {
    const Byte* source = job.source + r * job.source_stride;
    Byte* target = job.target + r * job.target_stride;
    for (Index c = 0; c < job.columns; c += kVectorBytes / Read::kTargetBytes, target += kVectorBytes) {
      const Byte* at = source + c * Read::kSourceBytes;
      const Index left = job.columns - c;
      store(target, Read::kWidens ? Read::lanes(at, left) : load_first<U32>(at, left * Read::kSourceBytes));
    }
  }
}

// Narrow values of consecutive rows are first joined into words.
template <class Read>
void transpose_rows(const Move& original) {
  constexpr int kPerWord = 4 / Read::kTargetBytes, kBits = 32 / kPerWord;
  const Move job = original;
  const Index row_bytes = (job.rows * Read::kTargetBytes + kStepPadding - 1) / kStepPadding * kStepPadding;
  for (Index r = 0; r < job.rows; r += kLanes * kPerWord) {
    for (Index c = 0; c < job.columns; c += kLanes) {
      const auto move = [&](Index rows, Index columns, Index bytes) __attribute__((always_inline)) {
        const Byte* source = job.source + r * job.source_stride + c * Read::kSourceBytes;
        U32 square[kLanes];
        TIERBENCH_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = U32{};
          for (int row = i * kPerWord; row < (i + 1) * kPerWord && row < rows; ++row) {
            const U32 values = Read::lanes(source + row * job.source_stride, columns);
            square[i] |= (values & (~0u >> (32 - kBits))) << (row % kPerWord * kBits);
          }
        }
        transpose_square(square);
        Byte* target = job.target + c * job.target_stride + r * Read::kTargetBytes;
        TIERBENCH_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < columns) store_first(target + i * job.target_stride, square[i], bytes);
        }
      };
      if (job.rows - r >= kLanes * kPerWord && job.columns - c >= kLanes) {
        move(kLanes * kPerWord, kLanes, kVectorBytes);
      } else {
        move(job.rows - r, job.columns - c, row_bytes - r * Read::kTargetBytes);
      }
    }
  }
}

template <class Read>
void sum_rows(const Byte* source, Index stride, Index rows, Index columns, std::int32_t* sums) {
  for (Index r = 0; r < rows; ++r, source += stride) {
    U32 sum{};
    for (Index c = 0; c < columns; c += kLanes) {
      sum += Read::lanes(source + c, columns - c);
    }
    sums[r] = total_in_every_lane(__builtin_convertvector(I32(sum), F32))[0];
  }
}

template <class Read>
void sum_columns(const Byte* source, Index stride, Index rows, Index columns, std::int32_t* sums) {
  for (Index c = 0; c < columns; c += kLanes) {
    U32 sum{};
    for (Index r = 0; r < rows; ++r) {
      sum += Read::lanes(source + r * stride + c, columns - c);
    }
    store_first(sums + c, sum, 4 * (columns - c));
  }
}

// Replaces each vector by change(vector, row, first column).
template <class Change>
TIERBENCH_INLINE void change_each(Columns matrix, Change change) {
  with_constant(matrix.vectors, [=](auto vectors) {
    float* at = matrix.data;
    for (Index r = 0, rows = matrix.rows; r < rows; ++r) {
      TIERBENCH_UNROLL
      for (int v = 0; v < decltype(vectors)::value; ++v, at += kLanes) {
        *reinterpret_cast<F32*>(at) = change(load<F32>(at), r, v * kLanes);
      }
    }
  });
}

// The low halves of a vector's words go first, and then the high ones.
template <class Extend>
void split_words(Columns words) {
  for (Index i = 0; i < words.rows * words.vectors; ++i) {
    float* at = words.data + i * kLanes;
    const U32 both = load<U32>(at);
    store(at, Extend::low_halves(both & 0xffff));
    store(at + kLanes / 2, Extend::low_halves(both >> 16));
  }
}

// Two rows make a step, in which each vector has its even columns' two words and then its odd ones'.
void pair_words(Columns words) {
  for (Index r = 0; r < words.rows; r += 2) {
    float* step = words.data + r * words.vectors * kLanes;
    U32 both[8];
    __builtin_memcpy(both, step, 2 * words.vectors * kVectorBytes);
    for (int v = 0; v < words.vectors; ++v) {
      store(step + 2 * v * kLanes, alternate<0>(both[v], both[words.vectors + v], kEachLane));
      store(step + (2 * v + 1) * kLanes, alternate<1>(both[v], both[words.vectors + v], kEachLane));
    }
  }
}

TIERBENCH_INLINE F32 corrected(I32 sums, Offsets offsets, Index row, int column) {
  return __builtin_convertvector(sums + offsets.of_rows[row] + load<I32>(offsets.of_columns + column), F32);
}

void dequantize(Columns scores, Offsets offsets, float unit, Quantization qparams) {
  const auto convert = [=](auto finish) {
    if (!offsets.of_rows) return change_each(scores, [=](F32 sums, Index, int) { return finish(sums); });
    change_each(scores,
                [=](F32 sums, Index r, int c) { return finish(corrected(I32(sums), offsets, r, c)); });
  };
  if (qparams.scale == 0) return convert([](F32 sums) { return sums; });
  const float factor = unit / qparams.scale;
  const F32 low = splat(kRounder - 128 - qparams.zero), high = splat(kRounder + 127 - qparams.zero);
  convert([=](F32 sums) { return clip(sums * factor + kRounder, low, high) - kRounder; });
}

void add_key_mask(Columns scores, float scale, const float* mask) {
  change_each(scores, [=](F32 x, Index r, int) { return x * scale + mask[r]; });
}

void add_mask(Columns scores, float scale, const float* mask) {
  const Index width = scores.vectors * kLanes;
  change_each(scores, [=](F32 x, Index r, int c) { return x * scale + load<F32>(mask + r * width + c); });
}

void hide(Columns scores, int first_key, const std::int32_t* firsts, const std::int32_t* ends) {
  change_each(scores, [=](F32 x, Index r, int c) {
    const I32 key = int(first_key + r) + I32{};
    const F32 hidden = splat(-__builtin_inff());
    x = key < load<I32>(firsts + c) ? hidden : x;
    return key < load<I32>(ends + c) ? x : hidden;
  });
}

void raise_maxima(Columns scores, float* maxima) {
  with_constant(scores.vectors, [=](auto vectors) {
    // Two rows at a time, so that no comparison waits for the one before it.
    constexpr int kVectors = decltype(vectors)::value;
    F32 most[2][kVectors];
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      most[0][v] = most[1][v] = load<F32>(maxima + v * kLanes);
    }
    for (Index r = 0; r < scores.rows; r += 2) {
      TIERBENCH_UNROLL
      for (int i = 0; i < 2 * kVectors; ++i) {
        const Index row = least(r + i / kVectors, scores.rows - 1);
        const F32 x = load<F32>(scores.data + (row * kVectors + i % kVectors) * kLanes);
        F32& held = most[i / kVectors][i % kVectors];
        held = held > x ? held : x;
      }
    }
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(maxima + v * kLanes, most[0][v] > most[1][v] ? most[0][v] : most[1][v]);
    }
  });
}

// Replaces each x by 2^x. Under 2^-50 it gives zero, so that no weight or product of one is ever subnormal.
// The vectors advance side by side, since a processor cannot look far enough ahead to overlap such long
// chains.
template <int kCount>
TIERBENCH_INLINE void to_weights(F32 (&x)[kCount]) {
  constexpr float kLeast = -50;
#if defined(TIERBENCH_AVX512) && !defined(TIERBENCH_SIMDE)
  // A fit of 2^r from 0 to 1, which is off by 1e-7, and exact at 0.
  constexpr float kTerms[] = {0.001867182f, 0.009016687f, 0.055800447f, 0.240164153f, 0.693151363f, 1};
  F32 fractions[kCount], sums[kCount];
  TIERBENCH_UNROLL
  for (int i = 0; i < kCount; ++i) {
    fractions[i] = pinned(F32(_mm512_reduce_ps(x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)));
    sums[i] = splat(kTerms[0]);
  }
  TIERBENCH_UNROLL
  for (int term = 1; term < 6; ++term) {
    TIERBENCH_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sums[i] = pinned(sums[i] * fractions[i] + kTerms[term]);
    }
  }
  TIERBENCH_UNROLL
  for (int i = 0; i < kCount; ++i) {
    x[i] = _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x[i], splat(kLeast), _CMP_NLT_UQ), sums[i], x[i]);
  }
#else
  TIERBENCH_UNROLL
  for (F32& each : x) {
    const I32 negligible = each < kLeast;
    each = negligible ? F32{} : power_of_two(negligible ? F32{} : each);
  }
#endif
}

void scale_columns(Columns outputs, const float* factors) {
  change_each(outputs, [=](F32 x, Index, int c) { return x * load<F32>(factors + c); });
}

template <class Extend>
void rebase(Columns outputs, float scale, float leeway, const float* before, float* maxima, float* totals) {
  float factors[4 * kLanes];
  unsigned changed = 0;
  for (int c = 0; c < outputs.vectors * kLanes; c += kLanes) {
    const F32 exponent = (load<F32>(before + c) - load<F32>(maxima + c)) * (scale * kLog2E);
    const I32 stays = exponent > -leeway;
    F32 factor[] = {stays ? F32{} : exponent};
    to_weights(factor);
    changed |= Extend::below(I32(factor[0]), I32(splat(1)));
    store(factors + c, factor[0]);
    store(maxima + c, stays ? load<F32>(before + c) : load<F32>(maxima + c));
    store(totals + c, load<F32>(totals + c) * factor[0]);
  }
  if (changed) scale_columns(outputs, factors);
}

void exponentiate(Columns scores, float scale, const float* maxima, float* totals) {
  with_constant(scores.vectors, [=](auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    const float factor = scale * kLog2E;
    F32 most[kVectors], sums[kVectors] = {};
    __builtin_memcpy(most, maxima, sizeof most);
    float* at = scores.data;
    const auto take = [&](auto rows) __attribute__((always_inline)) {
      constexpr int kCount = decltype(rows)::value * kVectors;
      F32 x[kCount];
      TIERBENCH_UNROLL
      for (int i = 0; i < kCount; ++i) {
        x[i] = pinned((load<F32>(at + i * kLanes) - most[i % kVectors]) * factor);
      }
      to_weights(x);
      TIERBENCH_UNROLL
      for (int i = 0; i < kCount; ++i) {
        sums[i % kVectors] += x[i];
        store(at + i * kLanes, x[i]);
      }
      at += kCount * kLanes;
    };
    constexpr int kRows = kRegisters == 32 && kVectors < 4 ? 6 / kVectors : 1;
    Index left = scores.rows;
    for (; left >= kRows; left -= kRows) {
      take(Constant<kRows>{});
    }
    for (; left > 0; --left) {
      take(Constant<1>{});
    }
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(totals + v * kLanes, load<F32>(totals + v * kLanes) + sums[v]);
    }
  });
}

// Ties round up. A NaN may be lost here, but its column's total keeps it.
void to_bf16(Columns weights, Byte* words) {
  const Index width = weights.vectors * kLanes;
  for (Index r = 0; r < weights.rows; r += 2) {
    const float* row = weights.data + r * width;
    for (Index c = 0; c < width; c += kLanes, words += kVectorBytes) {
      store(words,
            (load<U32>(row + c) + 0x8000) >> 16 | ((load<U32>(row + width + c) + 0x8000) & 0xffff0000));
    }
  }
}

void to_int8(Columns weights, const float* factors, int zero, float* totals, Byte* words) {
  const Index width = weights.vectors * kLanes;
  const F32 most = splat(kRounder + 127 - zero);
  const std::uint32_t raise = (zero + 128) * 0x01010101u;  // carries nowhere, as no code is above 127
  for (Index c = 0; c < width; c += kLanes) {
    const F32 factor = load<F32>(factors + c);
    U32 sum{};
    for (Index r = 0; r < weights.rows; r += 4) {
      U32 word{};
      TIERBENCH_UNROLL
      for (int i = 0; i < 4; ++i) {
        float* at = weights.data + (r + i) * width + c;
        F32 rounded = load<F32>(at) * factor + kRounder;
        rounded = rounded < most ? rounded : most;
        if (!words) store(at, rounded - kRounder);
        sum += U32(rounded);
        word |= (U32(rounded) & 0xff) << 8 * i;
      }
      if (words) store(words + r * width + 4 * c, (word + raise) ^ 0x80808080);
    }
    sum -= U32(splat(kRounder)) * std::uint32_t(weights.rows);
    store(totals + c, load<F32>(totals + c) + __builtin_convertvector(I32(sum), F32));
  }
}

void add_integer_sums(Columns outputs, const Byte* sums, Offsets offsets) {
  const Index width = outputs.vectors * kLanes;
  change_each(outputs, [=](F32 x, Index r, int c) {
    return x + corrected(load<I32>(sums + 4 * (r * width + c)), offsets, r, c);
  });
}

template <class Read>
void dot_keys(const HostRows& original, const float* queries, Columns scores) {
  const HostRows keys = original;
  const Index pitch = (keys.depth + kLanes - 1) / kLanes * kLanes;
  I32 lanes;
  for (int i = 0; i < kLanes; ++i) {
    lanes[i] = i;
  }
  with_constant(keys.columns, [&](auto columns) {
    for (Index r = 0; r < scores.rows; ++r) {
      const Byte* key = keys.data + r * keys.stride;
      F32 sums[decltype(columns)::value] = {}, row{};
      for (Index d = 0; d < keys.depth; d += kLanes) {
        const F32 values = Read::floats(key + d * Read::kSourceBytes, keys.depth - d, keys.zero);
        TIERBENCH_UNROLL
        for (int c = 0; c < decltype(columns)::value; ++c) {
          sums[c] += values * load<F32>(queries + c * pitch + d);
        }
      }
      TIERBENCH_UNROLL
      for (int c = 0; c < decltype(columns)::value; ++c) {
        row = lanes == c ? total_in_every_lane(sums[c]) : row;
      }
      store(scores.data + r * kLanes, row);
    }
  });
}

template <class Read>
void add_values(const HostRows& original, Columns weights, float* outputs) {
  const HostRows values = original;
  const auto add = [&](auto columns, auto vectors, Index first, Index count) {
    F32 sums[decltype(columns)::value][decltype(vectors)::value] = {};
    for (Index r = 0; r < weights.rows; ++r) {
      const Byte* row = values.data + r * values.stride + first * Read::kSourceBytes;
      TIERBENCH_UNROLL
      for (int v = 0; v < decltype(vectors)::value; ++v) {
        const F32 x =
            Read::floats(row + v * kLanes * Read::kSourceBytes, vectors > 1 ? kLanes : count, values.zero);
        TIERBENCH_UNROLL
        for (int c = 0; c < decltype(columns)::value; ++c) {
          sums[c][v] += x * weights.data[r * kLanes + c];
        }
      }
    }
    float flat[decltype(columns)::value][decltype(vectors)::value * kLanes];
    __builtin_memcpy(flat, sums, sizeof flat);
    for (Index d = 0; d < count; ++d) {
      for (int c = 0; c < decltype(columns)::value; ++c) {
        outputs[(first + d) * kLanes + c] += flat[c][d];
      }
    }
  };
  with_constant(values.columns, [&](auto columns) {
    Index d = 0;
    for (; d + 4 * kLanes <= values.depth; d += 4 * kLanes) {
      add(columns, Constant<4>{}, d, 4 * kLanes);
    }
    for (; d < values.depth; d += kLanes) {
      add(columns, Constant<1>{}, d, least(kLanes, values.depth - d));
    }
  });
}

template <class Extend, Reading kReading>
void add_reading(AttentionKernels& set) {
  using Read = Reader<Extend, kReading>;
  constexpr int kIndex = static_cast<int>(kReading);
  set.copy[kIndex] = copy_rows<Read>;
  set.transpose[kIndex] = transpose_rows<Read>;
  if constexpr (kReading != Reading::kHalves) {
    set.dot_keys[kIndex] = dot_keys<Read>;
    set.add_values[kIndex] = add_values<Read>;
  }
}

template <class Extend>
void add_attention(AttentionKernels& set) {
  add_reading<Extend, Reading::kWords>(set);
  add_reading<Extend, Reading::kHalves>(set);
  add_reading<Extend, Reading::kBytes>(set);
  add_reading<Extend, Reading::kWidenFp16>(set);
  add_reading<Extend, Reading::kWidenBf16>(set);
  set.sum_rows = sum_rows<Reader<Extend, Reading::kBytes>>;
  set.sum_columns = sum_columns<Reader<Extend, Reading::kBytes>>;
  set.split_words = split_words<Extend>;
  set.pair_words = pair_words;
  set.dequantize = dequantize;
  set.add_key_mask = add_key_mask;
  set.add_mask = add_mask;
  set.hide = hide;
  set.raise_maxima = raise_maxima;
  set.rebase = rebase<Extend>;
  set.exponentiate = exponentiate;
  set.to_bf16 = to_bf16;
  set.to_int8 = to_int8;
  set.add_sums = add_integer_sums;
  set.scale = scale_columns;
}

}  // namespace
}  // namespace tierbench
