// One row of input times several panels at once.
//
// A core reads memory faster along a few distant streams than along one: by a third on Zen 3. The panels
// also share each broadcast, and give a lone row enough independent sums to hide their latency.
#pragma once

#include "simd/tile.h"

namespace tierbench {
namespace {

constexpr int kStreamAheadBytes = 1280;

// Prefetches for each cache line that starts in one vector of a step. Narrow weights take too many
// instructions for their loads to run far ahead, and prefetching only some lines is slower than none.
template <class Op>
TIERBENCH_INLINE void prefetch_vector(const Byte* step, int vector) {
  const auto ahead = reinterpret_cast<std::uintptr_t>(step) + kStreamAheadBytes;
  TIERBENCH_UNROLL
  for (int line = 0; line < Op::kVectors * Op::kWeightBytes; line += kCacheLine) {
    if (line / Op::kWeightBytes == vector) __builtin_prefetch(reinterpret_cast<void*>(ahead + line));
  }
}

// The offsets are as cold as the weights, and the streams would stand still while the epilogue waited.
template <class Op>
TIERBENCH_INLINE void prefetch_offsets(const Tile (&tiles)[kStreams]) {
  for (const Tile& tile : tiles) {
    TIERBENCH_UNROLL
    for (int column = 0; column < Op::kVectors * Op::kColumns; column += kCacheLine / 4) {
      __builtin_prefetch(tile.column_offsets + column);
    }
    __builtin_prefetch(tile.column_offsets + Op::kVectors * Op::kColumns - 1);  // they need not be aligned
  }
}

// One step of each stream. The inputs of a few fields stay in registers while all the weights pass by.
template <class Op, int kAbreast, int kVectors>
TIERBENCH_INLINE void multiply_abreast(typename Op::Sum (&sums)[kAbreast][1][kVectors], const Byte* step,
                                       const Byte* weights, Index stream_bytes) {
  constexpr int kHeld = Op::kFields < 4 ? Op::kFields : 4;
  TIERBENCH_UNROLL
  for (int first = 0; first < Op::kFields; first += kHeld) {
    decltype(Op::input(step, 0)) inputs[kHeld];
    TIERBENCH_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      inputs[i] = Op::input(step, first + i);
    }
    TIERBENCH_UNROLL
    for (int s = 0; s < kAbreast; ++s) {
      const Byte* stream = weights + s * stream_bytes;
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (first == 0) prefetch_vector<Op>(stream, v);
        TIERBENCH_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          sums[s][0][v] =
              Op::mac(sums[s][0][v], inputs[i], Op::weights(stream + v * Op::kWeightBytes, first + i));
        }
      }
      order_loads();
    }
  }
}

template <class Op>
void multiply_streams(const Tile (&tiles)[kStreams]) {
  constexpr int kVectors = Op::kVectors;
  constexpr int kStepBytes = kVectors * Op::kWeightBytes;
  constexpr Index kBurstSteps = Op::kFlushSteps ? Op::kFlushSteps : kMostChainSteps;
  // An Op with two sums per vector has registers for half of the panels, so the halves take turns.
  constexpr int kAbreast = kStreams * kVectorBytes / sizeof(typename Op::Sum);
  const Run run = *tiles[0].runs;
  const Byte* row = tiles[0].rows[0] + run.offset;
  const Index stream_bytes = tiles[1].weights - tiles[0].weights;
  if constexpr (Op::kColumnOffsets) prefetch_offsets<Op>(tiles);

  typename Op::Result results[kStreams][1][kVectors * Op::kColumns / kLanes] = {};
  for (Index start = 0; start < run.steps; start += kBurstSteps) {
    const Index end = least(start + kBurstSteps, run.steps);
    TIERBENCH_UNROLL
    for (int first = 0; first < kStreams; first += kAbreast) {
      typename Op::Sum sums[kAbreast][1][kVectors] = {};
      const Byte* weights = tiles[first].weights + start * kStepBytes;
      Index step = start;
      do {
        multiply_abreast<Op>(sums, row + step * kInputBytes<Op>, weights, stream_bytes);
        weights += kStepBytes;
      } while (++step != end);
      hand_over(sums);
      TIERBENCH_UNROLL
      for (int s = 0; s < kAbreast; ++s) {
        add_sums<Op, false>(sums[s], results[first + s][0]);
      }
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    store_results<Op>(tiles[s], results[s]);
  }
}

}  // namespace
}  // namespace tierbench
