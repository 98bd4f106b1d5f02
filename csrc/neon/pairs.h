// The loops for smmla and bfmmla, which multiply a pair of rows by a pair of columns into a 2 x 2 block of
// sums.
//
// A step is 8 bytes of each row. A full tile is 6 rows by 16 columns: 24 registers of sums, 6 of inputs
// (three pairs of rows, for two steps) and 2 of weights. Rows are paired as they are loaded, which costs one
// zip for every 8 multiplications, and saves packing the input. A row without a partner takes the dot product
// of the same type, on the same weights.
//
// Of every four columns, one pair is the first and third, and the other the second and fourth. A pair's sums
// lie as (column, row), so transposing the two pairs' registers gives each row's four sums in order.
#pragma once

#include <arm_neon.h>

#include "simd/describe.h"

namespace tierbench {
namespace {

constexpr int kPairStepBytes = 8;  // of one row

// The layouts for inputs of this type, and weights of kBits that are stored kBias higher. An Op adds kName,
// kDotName, Sum and Result, and multiply(sum, columns, rows) and dot(sum, columns, row).
//
// Narrow weights share a byte with those of other pairs of columns, as its fields. They are never masked: the
// byte is multiplied whole, and again after each shift to the right. Each of those sums then holds the next
// one, 2^kBits times over, and loses it at the end. Sums wrap, so that is exact wherever the result fits.
template <class Value, int kBits = 8 * sizeof(Value), int kBias = 0>
struct PairsOp : OpDefaults {
  using Weight = Value;
  static constexpr int kFieldBits = kBits;
  static constexpr int kFields = 8 * sizeof(Value) / kBits;
  static constexpr int kPairs = kFields > 2 ? kFields : 2;  // of columns, in what Layouts calls a vector
  static constexpr int kColumns = 2 * kPairs;
  static constexpr int kVectors = 16 / kColumns;
  static constexpr int kDepth = kPairStepBytes / sizeof(Value);
  static constexpr int kWeightBytes = kPairs / kFields * kVectorBytes;
  static constexpr int kWeightBias = kBias;
  // A ragged step of floats is filled with zeros, since a zero weight would not cancel a neighbour's NaN.
  static constexpr int kUnitValues = sizeof(Value) == 1 ? 1 : kDepth;
  static constexpr int kUnitBytes = kUnitValues * sizeof(Value);
  static constexpr int kChunkValues = kVectorBytes / sizeof(Value);
  static constexpr bool kStageCopies = true;

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    store(target, load<U8>(source));
  }
  static constexpr auto stage = stage_chunks<PairsOp, Value>;

  static void encode(const Value (&block)[kDepth][kColumns], Byte* target) {
    std::make_unsigned_t<Value> registers[kPairs / kFields][2][kDepth] = {};
    TIERBENCH_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const int pair = column / 4 * 2 + column % 2;
      TIERBENCH_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        const unsigned field = (block[k][column] + kBias) & ((1 << kBits) - 1);
        registers[pair / kFields][column / 2 % 2][k] |= field << pair % kFields * kBits;
      }
    }
    __builtin_memcpy(target, registers, sizeof registers);
  }
};

TIERBENCH_INLINE U8 load_step(const Byte* step) {
  U8 value;  // loading half of a register clears the rest, which GCC would spend an instruction on
  asm volatile("ldr %d0, %1" : "=w"(value) : "m"(*reinterpret_cast<const Byte(*)[kPairStepBytes]>(step)));
  return value;
}
TIERBENCH_INLINE U8 first_halves(U8 a, U8 b) { return pinned(U8(vzip1q_u64(uint64x2_t(a), uint64x2_t(b)))); }
TIERBENCH_INLINE U8 second_halves(U8 a, U8 b) { return pinned(U8(vzip2q_u64(uint64x2_t(a), uint64x2_t(b)))); }

// Calls use(pair, columns) for each pair of columns in one step of a panel.
template <class Op, int kVectors, class Use>
TIERBENCH_INLINE void for_each_pair(const Byte* step, Use use) {
  constexpr int kLoads = Op::kWeightBytes / kVectorBytes;
  TIERBENCH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    order_loads();
    U8 columns[kLoads];
    TIERBENCH_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      columns[i] = load<U8>(step + (v * kLoads + i) * kVectorBytes);
    }
    TIERBENCH_UNROLL
    for (int pair = 0; pair < Op::kPairs; ++pair) {
      U8& held = columns[pair / Op::kFields];
      if constexpr (Op::kFields > 1) {
        if (pair > 0) asm volatile("ushr %0.16b, %0.16b, %1" : "+w"(held) : "i"(Op::kFieldBits));
      }
      use(v * Op::kPairs + pair, held);
    }
  }
  order_loads();
}

// One step, or two, whose inputs then load as whole registers.
template <class Op, int kRows, int kVectors, int kSteps, class Sums>
TIERBENCH_INLINE void multiply_steps(Sums& sums, const Byte* const (&rows)[kRows], Index at,
                                     const Byte* weights) {
  const auto row = [&](int r) __attribute__((always_inline)) {
    return kSteps == 1 ? load_step(rows[r] + at) : load<U8>(rows[r] + at);
  };
  U8 inputs[kSteps][(kRows + 1) / 2];
  TIERBENCH_UNROLL
  for (int r = 0; r < kRows; r += 2) {
    const U8 upper = row(r);
    const U8 lower = r + 1 < kRows ? row(r + 1) : upper;
    inputs[0][r / 2] = first_halves(upper, lower);
    if constexpr (kSteps == 2) inputs[1][r / 2] = second_halves(upper, lower);
    order_loads();
  }
  TIERBENCH_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const auto multiply = [&](int pair, U8 columns) __attribute__((always_inline)) {
      TIERBENCH_UNROLL
      for (int r = 0; r < kRows; r += 2) {
        auto& sum = sums[r / 2][pair];
        const U8 input = inputs[step][r / 2];
        sum = r + 1 < kRows ? Op::multiply(sum, columns, input) : Op::dot(sum, columns, input);
      }
    };
    for_each_pair<Op, kVectors>(weights + step * kVectors * Op::kWeightBytes, multiply);
  }
}

// Turns the sums of pairs into those of rows. A dot product leaves half of its row's sum in each row's place.
template <class Op, int kRows, int kVectors, class Sum>
TIERBENCH_INLINE void unpair(const Sum (&sums)[(kRows + 1) / 2][2 * kVectors],
                             Sum (&results)[kRows][kVectors]) {
  TIERBENCH_UNROLL
  for (int r = 0; r < kRows; r += 2) {
    const auto pair = [&](int i) __attribute__((always_inline)) {
      Sum sum = sums[r / 2][i];
      if constexpr (Op::kFields > 1) {
        if ((i + 1) % Op::kFields != 0) sum -= sums[r / 2][i + 1] << Op::kFieldBits;
      }
      return uint32x4_t(sum);
    };
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Sum upper = Sum(vtrn1q_u32(pair(2 * v), pair(2 * v + 1)));
      const Sum lower = Sum(vtrn2q_u32(pair(2 * v), pair(2 * v + 1)));
      results[r][v] = r + 1 < kRows ? upper : upper + lower;
      if (r + 1 < kRows) results[r + 1][v] = lower;
    }
  }
}

template <class Op, int kRows, int kVectors>
TIERBENCH_INLINE void multiply_paired_rows(const Tile& tile, Cursor& cursor) {
  constexpr int kStepBytes = kVectors * Op::kWeightBytes;
  const Byte* rows[kRows];
  find_rows(tile, cursor, rows);
  typename Op::Sum sums[(kRows + 1) / 2][kVectors * Op::kPairs] = {};
  Prefetch prefetch{cursor.prefetch, tile.prefetch.stride, tile.prefetch.gap};
  const Run* run = tile.runs;
  const Run* runs_end = tile.runs_end;
  do {
    Index at = tile.shift + run->offset;
    const Byte* weights = tile.weights + run->first_step * kStepBytes;
    const Byte* end = weights + run->steps * kStepBytes;
    const auto advance = [&](auto steps) __attribute__((always_inline)) {
      constexpr int kBytes = steps * kStepBytes;
      TIERBENCH_UNROLL
      for (int step = 0; step < steps; ++step) {
        prefetch_step<kStepBytes>(prefetch.start + step * prefetch.stride, prefetch.gap);
      }
      multiply_steps<Op, kRows, kVectors, steps>(sums, rows, at, weights);
      prefetch.start = hidden(prefetch.start + steps * prefetch.stride);
      at = hidden(at + steps * kPairStepBytes);
      weights = hidden(weights + kBytes);
    };
    if (run->steps % 2) advance(std::integral_constant<int, 1>());
    while (weights != end) {
      advance(std::integral_constant<int, 2>());
    }
  } while (++run != runs_end);
  hand_over(sums);
  typename Op::Sum results[kRows][kVectors * Op::kColumns / kLanes];
  unpair<Op>(sums, results);
  store_results<Op>(tile, results, cursor.row);
  cursor.prefetch = prefetch.start;
}

template <class Op, int kRows, int kVectors>
void multiply_pairs(const Tile& tile) {
  Cursor cursor{0, tile.prefetch.start};
  do {
    prefetch_output<kRows, kVectors * Op::kColumns>(tile, cursor.row);
    multiply_paired_rows<Op, kRows, kVectors>(tile, cursor);
  } while ((cursor.row += kRows) != tile.count * kRows);
}

// Prefetches what a stream will read `ahead_bytes` from this step.
template <class Op>
TIERBENCH_INLINE void prefetch_stream(const Byte* step, int ahead_bytes) {
  TIERBENCH_UNROLL
  for (int line = 0; line < Op::kVectors * Op::kWeightBytes; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(step) + ahead_bytes + line));
  }
}

// One row of integers times all the streams at once. The row is paired with zeros, after it for the even
// pairs of columns and before it for the odd ones. Two pairs then share a register, as four columns do with
// sdot.
template <class Op>
void multiply_integer_streams(const Tile (&tiles)[kStreams]) {
  constexpr int kResults = Op::kVectors * Op::kColumns / kLanes;
  const Byte* row = tiles[0].rows[0] + tiles[0].runs->offset;
  const Byte* end = row + tiles[0].runs->steps * kPairStepBytes;
  const Byte* weights = tiles[0].weights;
  const Index stream_bytes = tiles[1].weights - weights;
  U32 shared[kStreams][kResults] = {};
  do {
    const U8 step = load_step(row);
    const U8 inputs[2] = {step, U8(vextq_u8(uint8x16_t(step), uint8x16_t(step), kPairStepBytes))};
    TIERBENCH_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      const Byte* stream = weights + s * stream_bytes;
      prefetch_stream<Op>(stream, kStreamAheadBytes);
      for_each_pair<Op, Op::kVectors>(stream, [&](int pair, U8 columns) __attribute__((always_inline)) {
        shared[s][pair / 2] = Op::multiply(shared[s][pair / 2], columns, inputs[pair % 2]);
      });
    }
    weights += Op::kVectors * Op::kWeightBytes;
  } while ((row += kPairStepBytes) != end);
  hand_over(shared);
  TIERBENCH_UNROLL
  for (int s = 0; s < kStreams; ++s) {
    U32 sums[1][2 * kResults], results[1][kResults];
    TIERBENCH_UNROLL
    for (int v = 0; v < kResults; ++v) {
      sums[0][2 * v] = shared[s][v] & U32{~0u, 0, ~0u, 0};
      sums[0][2 * v + 1] = shared[s][v] & U32{0, ~0u, 0, ~0u};
    }
    unpair<Op>(sums, results);
    store_results<Op>(tiles[s], results);
  }
}

// Floats cannot share registers so, as zero times one column's infinity would spoil another. That leaves
// registers for half of the streams at a time, and they prefetch twice as far to keep as many bytes in
// flight.
template <class Op>
void multiply_float_streams(const Tile (&tiles)[kStreams]) {
  constexpr int kAbreast = kStreams / 2;
  constexpr int kStepBytes = Op::kVectors * Op::kWeightBytes;
  const Run run = *tiles[0].runs;
  const Byte* row = tiles[0].rows[0] + run.offset;
  const Index stream_bytes = tiles[1].weights - tiles[0].weights;
  F32 totals[kStreams][1][Op::kVectors] = {};
  for (int first = 0; first < kStreams; first += kAbreast) {
    for (Index start = 0; start < run.steps; start += kMostChainSteps) {
      const Index end = least(start + kMostChainSteps, run.steps);
      const Byte* weights = tiles[first].weights + start * kStepBytes;
      F32 sums[kAbreast][1][Op::kVectors * Op::kPairs] = {};
      Index step = start;
      do {
        const U8 input = U8(vdupq_n_u64(load<std::uint64_t>(row + step * kPairStepBytes)));
        TIERBENCH_UNROLL
        for (int s = 0; s < kAbreast; ++s) {
          const Byte* stream = weights + s * stream_bytes;
          prefetch_stream<Op>(stream, 2 * kStreamAheadBytes);
          for_each_pair<Op, Op::kVectors>(stream, [&](int pair, U8 columns) __attribute__((always_inline)) {
            sums[s][0][pair] = Op::dot(sums[s][0][pair], columns, input);
          });
        }
        weights += kStepBytes;
      } while (++step != end);
      hand_over(sums);
      TIERBENCH_UNROLL
      for (int s = 0; s < kAbreast; ++s) {
        F32 results[1][Op::kVectors];
        unpair<Op>(sums[s], results);
        TIERBENCH_UNROLL
        for (int v = 0; v < Op::kVectors; ++v) {
          totals[first + s][0][v] += results[0][v];
        }
      }
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    store_results<Op>(tiles[s], totals[s]);
  }
}

// Gives peak() an Op's multiplication of pairs, or its dot product, which does half as much.
template <class Op, bool kDot>
struct PairsProbe : OpDefaults {
  using Sum = typename Op::Sum;
  static constexpr int kDepth = kDot ? Op::kDepth / 2 : Op::kDepth;

  static TIERBENCH_INLINE U8 input(const Byte* step, int) { return load<U8>(step + kVectorBytes); }
  static TIERBENCH_INLINE U8 weights(const Byte* step, int) { return load<U8>(step); }
  static TIERBENCH_INLINE Sum mac(Sum sum, U8 input, U8 weights) {
    return kDot ? Op::dot(sum, weights, input) : Op::multiply(sum, weights, input);
  }
};

template <class Op>
struct PairTiles {
  template <int kRows, int kVectors>
  static constexpr auto run = multiply_pairs<Op, kRows, kVectors>;
};

// On some cores the dot product has the higher peak, as bfdot has on a Cortex-A520, so it is probed too.
template <class Op>
void add_pairs(ProductKernels& set, Precision precision) {
  MicroKernel kernel{};
  describe_layouts<Op>(kernel);
  add_tiles<PairTiles<Op>, Op::kVectors>(kernel.tile);
  if constexpr (std::is_same_v<typename Op::Sum, F32>) {
    kernel.streams = multiply_float_streams<Op>;
  } else {
    kernel.streams = multiply_integer_streams<Op>;
  }
  if constexpr (Op::kWeightBias != 0) kernel.row_offset = Op::row_offset;
  kernel.peak = peak<PairsProbe<Op, false>>;
  set.product[precision] = kernel;
  set.second_probe[precision] = {Op::kDotName, peak<PairsProbe<Op, true>>};
}

}  // namespace
}  // namespace tierbench
