// The one micro-kernel loop, and the probe of its roof. An Op supplies the arithmetic and the layouts.
//
// A tile is 6 rows by 4 vectors with 32 registers (24 sums, 4 of weights, 1 input), or by 2 vectors with 16
// (12, 2 and 1). Inputs are broadcast straight from their rows, so nothing but the weights is ever
// transposed.
#pragma once

#include <type_traits>

#include "simd/fused.h"
#include "simd/registers.h"

namespace tierbench {
namespace {

constexpr int kTileRows = 6;

// What an Op inherits unless it says otherwise. It must add:
//   Weight, kName, kDepth, kUnitBytes   see Layouts
//   stage                               host inputs to the layout that input() reads
//   encode(block[kDepth][kColumns], to) host weights to the layout that weights() reads
//   input(step, field), weights(step, field), and mac(sum, input, weights)
struct OpDefaults {
  using Sum = U32;        // held in a register
  using Result = U32;     // stored
  using Target = ToFp32;  // what a fused epilogue stores, if the Result is F32
  static constexpr int kVectors = kRegisters == 32 ? 4 : 2;
  static constexpr int kColumns = kLanes;
  static constexpr int kWeightBytes = kVectorBytes;
  static constexpr int kUnitValues = 1;
  static constexpr int kFields = 1;  // multiplications per step, where a byte holds several weights
  static constexpr int kFlushSteps =
      0;  // steps that a narrow Sum lasts before widen(sum, results) empties it
  static constexpr bool kStepsInPairs =
      false;                             // where issuing the loop's own instructions would set its pace
  static constexpr int kScale = 1;       // result = kScale x sum + the offsets
  static constexpr int kWeightBias = 0;  // added to stored weights; costs a row offset
  static constexpr bool kColumnOffsets = false;  // if set, the sum of column_offset(weight) down a column
  static constexpr bool kStageCopies = false;
  static constexpr bool kZeroReadsOne = false;
  static constexpr bool kReadsPacked = false;
  static constexpr void (*stage_packed)(const Byte*, Index, Byte*) = nullptr;
};

template <class Op>
constexpr int kInputBytes = Op::kDepth / Op::kUnitValues * Op::kUnitBytes;

// With kStarts, the sums hold nothing yet, and the first products take their place.
template <class Op, bool kStarts = false, int kRows, int kVectors>
TIERBENCH_INLINE void multiply_step(typename Op::Sum (&sums)[kRows][kVectors],
                                    const Byte* const (&rows)[kRows], Index at, const Byte* weights) {
  TIERBENCH_UNROLL
  for (int field = 0; field < Op::kFields; ++field) {
    // Packed weights are loaded again for each field, since a full tile has no register free to keep them.
    decltype(Op::weights(weights, 0)) columns[kVectors];
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = pinned(Op::weights(weights + v * Op::kWeightBytes, field));
    }
    TIERBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      order_loads();
      auto input = Op::input(rows[r] + at, field);  // if const, GCC would keep a struct in memory
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kStarts) {
          if (field == 0) {
            sums[r][v] = pinned(Op::products(input, columns[v]));
            continue;
          }
        }
        sums[r][v] = Op::mac(sums[r][v], input, columns[v]);
      }
    }
    order_loads();
  }
}

// `row` is the tile's first, among those of the call.
template <class Op, int kRows, int kVectors>
TIERBENCH_INLINE void store_results(const Tile& tile, typename Op::Result (&results)[kRows][kVectors],
                                    Index row = 0) {
  using Result = typename Op::Result;
  const Index* out_rows = hidden(tile.out_rows + row);
  const Index stride = tile.out_stride;
  if constexpr (std::is_same_v<Result, F32>) {
    const auto start = [&](int r) { return out_rows[r] * stride; };
    if (tile.fused.active) return store_fused<typename Op::Target>(tile.fused, results, tile.out, start);
  }
  const auto write = [&](auto start) __attribute__((always_inline)) {
    if constexpr (Op::kFlushSteps == 0 && kRows > 1) hand_over(results);
    Byte* out = tile.out;
    TIERBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Byte* first = hidden(out + out_rows[r] * stride);
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Byte* target = first + v * kVectorBytes;
        if constexpr (Op::kScale < 0) {
          store(target, start(r, v, target) - results[r][v] * -Op::kScale);
        } else {
          store(target, start(r, v, target) + results[r][v]);
        }
      }
    }
  };
  if (tile.accumulate) return write([](int, int, Byte* target) { return load<Result>(target); });
  if constexpr (Op::kColumnOffsets) {
    write([offsets = tile.column_offsets](int, int v, Byte*) { return load<U32>(offsets + v * kLanes); });
  } else if constexpr (Op::kWeightBias != 0) {
    write(
        [offsets = tile.row_offsets + row](int r, int, Byte*) { return std::uint32_t(offsets[r]) + U32{}; });
  } else {
    write([](int, int, Byte*) { return -Result{}; });  // adding -0.0 compiles to nothing
  }
}

// Where a call has got to.
struct Cursor {
  Index row;
  std::uintptr_t prefetch;
};

template <int kRows>
TIERBENCH_INLINE void find_rows(const Tile& tile, const Cursor& cursor, const Byte* (&rows)[kRows]) {
  const Byte* const* first = hidden(tile.rows + cursor.row);
  TIERBENCH_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = first[r];
  }
}

// The second half of the bytes lies `gap` further on.
template <int kBytes>
TIERBENCH_INLINE void prefetch_step(std::uintptr_t step, Index gap) {
  TIERBENCH_UNROLL
  for (int line = 0; line < kBytes; line += kCacheLine) {
    prefetch_to_l2(step + line + (2 * line < kBytes ? 0 : gap));
  }
}

template <class Op, int kPrefetchBytes, int kRows, int kVectors>
TIERBENCH_INLINE void multiply_loop(typename Op::Sum (&sums)[kRows][kVectors], const Tile& tile,
                                    const Run* run, const Run* runs_end, Cursor& cursor) {
  constexpr int kStepBytes = kVectors * Op::kWeightBytes;
  const Byte* rows[kRows];
  find_rows(tile, cursor, rows);
  std::uintptr_t prefetch = cursor.prefetch;
  const Index prefetch_stride = tile.prefetch.stride;
  const Index prefetch_gap = tile.prefetch.gap;
  do {
    Index at = tile.shift + run->offset;
    const Byte* weights = tile.weights + run->first_step * kStepBytes;
    const Byte* end = weights + run->steps * kStepBytes;
    const auto step = [&]() __attribute__((always_inline)) {
      prefetch_step<kPrefetchBytes>(prefetch, prefetch_gap);
      multiply_step<Op>(sums, rows, at, weights);
      prefetch += prefetch_stride;
      at += kInputBytes<Op>;
      weights += kStepBytes;
    };
    if constexpr (Op::kStepsInPairs) {
      if (run->steps % 2) step();
      if (weights == end) continue;
    }
    do {
      step();
      if constexpr (Op::kStepsInPairs) step();
      if constexpr (kRows > 1) {
        weights = hidden(weights);
        prefetch = hidden(prefetch);
      }
#ifdef __clang__
      // Clang would give each row a counter of its own. GCC forms better addresses if it can see this one.
      at = hidden(at);
#endif
    } while (weights != end);
  } while (++run != runs_end);
  cursor.prefetch = prefetch;
}

// A test inside the loop would cost what it saves, so the tiles that do most of the work have two loops. A
// step of several fields is long enough to hide its prefetches, and GCC would copy sums in a second loop.
template <class Op, int kRows, int kVectors>
TIERBENCH_INLINE void multiply_runs(typename Op::Sum (&sums)[kRows][kVectors], const Tile& tile,
                                    const Run* run, const Run* runs_end, Cursor& cursor) {
  // One row leaves no time for more than a nudge, and the hardware follows its single stream anyway.
  constexpr int kBytes = kRows == 1 ? kCacheLine : kVectors * Op::kWeightBytes;
  if constexpr (Op::kFields == 1 && kRows >= kTileRows - 1 && kBytes > 2 * kCacheLine) {
    if (tile.prefetch.sparse) {
      multiply_loop<Op, kCacheLine>(sums, tile, run, runs_end, cursor);
      return hand_over(sums);
    }
  }
  multiply_loop<Op, kBytes>(sums, tile, run, runs_end, cursor);
  hand_over(sums);
}

// Empties sums into `results`, widening them if they are narrow.
template <class Op, bool kFirst, int kRows, int kVectors>
TIERBENCH_INLINE void add_sums(const typename Op::Sum (&sums)[kRows][kVectors],
                               typename Op::Result* results) {
  TIERBENCH_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      typename Op::Result wide[Op::kColumns / kLanes];
      if constexpr (Op::kFlushSteps == 0) {
        wide[0] = sums[r][v];
      } else {
        Op::widen(sums[r][v], wide);
      }
      TIERBENCH_UNROLL
      for (const auto& part : wide) {
        *results = kFirst ? part : *results + part;
        ++results;
      }
      order_loads();
    }
  }
}

// As many steps as narrow sums last. Inlined into a loop, GCC would spill the sums.
template <class Op, int kRows, int kVectors, bool kFirst>
__attribute__((noinline)) void multiply_burst(U32* results, const Tile& tile, const Run* runs,
                                              const Run* runs_end, Cursor& cursor) {
  typename Op::Sum sums[kRows][kVectors] = {};
  multiply_runs<Op>(sums, tile, runs, runs_end, cursor);
  add_sums<Op, kFirst>(sums, results);
}

// Sums that last only a few steps would spend a third of their time in calls, so those bursts are unrolled.
template <class Op>
constexpr bool kFlushesInLoop = 0 < Op::kFlushSteps && Op::kFlushSteps <= 4;

template <class Op, int kRows, int kVectors>
__attribute__((noinline)) void multiply_short_bursts(U32* results, const Tile& tile, Cursor& cursor) {
  constexpr int kStepBytes = kVectors * Op::kWeightBytes;
  const Byte* rows[kRows];
  find_rows(tile, cursor, rows);
  TIERBENCH_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    results[i] = pinned(U32{});  // or GCC makes this a `rep stos`, which is slow to start
  }
  std::uintptr_t prefetch = cursor.prefetch;
  const Index prefetch_stride = tile.prefetch.stride;
  const Index prefetch_gap = tile.prefetch.gap;
  Index at;
  const Byte* weights;
  const auto burst = [&](int steps) __attribute__((always_inline)) {
    typename Op::Sum sums[kRows][kVectors];
    TIERBENCH_UNROLL
    for (int step = 0; step < steps; ++step) {
      prefetch_step<kStepBytes>(prefetch, prefetch_gap);
      if (step == 0) {
        multiply_step<Op, true>(sums, rows, at, weights);
      } else {
        multiply_step<Op>(sums, rows, at + step * kInputBytes<Op>, weights + step * kStepBytes);
      }
      prefetch += prefetch_stride;
    }
    at = hidden(at + steps * kInputBytes<Op>);
    weights += steps * kStepBytes;
    add_sums<Op, false>(sums, results);
    order_loads();  // the results stay in memory, as no register is free for them
  };
  for (const Run* run = tile.runs; run != tile.runs_end; ++run) {
    at = tile.shift + run->offset;
    weights = tile.weights + run->first_step * kStepBytes;
    Index steps = run->steps;
    for (; steps >= Op::kFlushSteps; steps -= Op::kFlushSteps) {
      burst(Op::kFlushSteps);
    }
    for (; steps > 0; --steps) {
      burst(1);
    }
  }
  cursor.prefetch = prefetch;
}

template <int kRows, int kColumns>
TIERBENCH_INLINE void prefetch_output(const Tile& tile, Index row) {
  const auto prefetch_rows = [&](const Byte* start) __attribute__((always_inline)) {
    const Index* out_rows = hidden(tile.out_rows + row);
    const Index stride = tile.out_stride;
    TIERBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Byte* first = hidden(start + out_rows[r] * stride);
      TIERBENCH_UNROLL
      for (int line = 0; line < kColumns * 4; line += kCacheLine) {
        __builtin_prefetch(first + line);
      }
    }
  };
  if (tile.prefetches_out) prefetch_rows(tile.out);
  if (tile.fused.residual) prefetch_rows(tile.fused.residual);
}

template <class Op, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  Cursor cursor{0, tile.prefetch.start};
  do {
    prefetch_output<kRows, kVectors * Op::kColumns>(tile, cursor.row);
    if constexpr (Op::kFlushSteps == 0) {
      typename Op::Sum sums[kRows][kVectors] = {};
      multiply_runs<Op>(sums, tile, tile.runs, tile.runs_end, cursor);
      store_results<Op>(tile, sums, cursor.row);
    } else if constexpr (kFlushesInLoop<Op>) {
      U32 results[kRows][kVectors];
      multiply_short_bursts<Op, kRows, kVectors>(reinterpret_cast<U32*>(results), tile, cursor);
      store_results<Op>(tile, results, cursor.row);
    } else {
      U32 results[kRows][kVectors * Op::kColumns / kLanes];
      auto burst = multiply_burst<Op, kRows, kVectors, true>;
      for (const Run* run = tile.runs; run != tile.runs_end;) {
        const Run* end = run;
        Index steps = 0;
        do {
          steps += end++->steps;
        } while (end != tile.runs_end && steps + end->steps <= Op::kFlushSteps);
        burst(reinterpret_cast<U32*>(results), tile, run, end, cursor);
        burst = multiply_burst<Op, kRows, kVectors, false>;
        run = end;
      }
      store_results<Op>(tile, results, cursor.row);
    }
  } while ((cursor.row += kRows) != tile.count * kRows);
}

// A full tile's multiplications with no loads, unpacking or widening: more than any kernel can reach.
template <class Op>
std::int64_t peak(Index repeats) {
  // As floats these bytes are about 0.001 of either sign: dense bits, and sums that stay normal and finite.
  alignas(kCacheLine) Byte bytes[2 * kVectorBytes];
  for (int i = 0; i < 2 * kVectorBytes; ++i) {
    bytes[i] = i % 2 ? (i % 8 < 4 ? 0x3a : 0xba) : 37 * i + 16;
  }
  constexpr int kVectors = Op::kVectors;
  auto input = Op::input(bytes, 0);
  auto weights = Op::weights(bytes, 0);
  typename Op::Sum sums[kTileRows * kVectors] = {};
  for (Index i = 0; i < repeats; ++i) {
    TIERBENCH_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        obscure(input);
        sums[r * kVectors + v] = Op::mac(sums[r * kVectors + v], input, weights);
        obscure(sums[r * kVectors + v]);
      }
    }
  }
  return std::int64_t{repeats} * kTileRows * kVectors * Op::kColumns * (Op::kDepth / Op::kFields);
}

}  // namespace
}  // namespace tierbench
