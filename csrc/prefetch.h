// Chooses what the tiles prefetch. A core reads from beyond L2 far more slowly than it multiplies, so each
// tile brings in a little of what later ones need.
#pragma once

#include <algorithm>
#include <array>

#include "problem.h"

namespace tierbench {

// Covers `bytes` in `steps` steps. Where a step has an even number of cache lines, it goes through both
// halves at once: a Xeon reads two streams a fifth faster than one.
inline Prefetch spread_over(Index steps, Index step_bytes, std::uintptr_t start, Index bytes) {
  if (step_bytes % (2 * kCacheLine) != 0) return {start, divide_up(bytes, steps), 0};
  return {start, divide_up(bytes, 2 * steps), (bytes - step_bytes) / 2};
}

// Weights that stay in L2 need no prefetch, so the tiles take turns at the arrays with a row for each pixel.
class RowsAhead {
 public:
  static constexpr Index kLeastSteps = 64;  // a shallower tile loses more to the bookkeeping than it gains

  explicit RowsAhead(Index tile_rows) : rows_(2 * tile_rows) {}

  void add(const void* start, Index row_bytes) {
    if (start) arrays_[count_++] = {reinterpret_cast<std::uintptr_t>(start), row_bytes, 0};
  }

  // For a tile whose rows end at `end_pixel`.
  Prefetch next(Index end_pixel, Index steps, Index step_bytes) {
    Array& array = arrays_[turn_];
    turn_ = turn_ + 1 == count_ ? 0 : turn_ + 1;
    const Index first = std::max(array.end_pixel, end_pixel);
    array.end_pixel = end_pixel + rows_;
    return spread_over(steps, step_bytes, array.start + first * array.row_bytes,
                       (array.end_pixel - first) * array.row_bytes);
  }

 private:
  struct Array {
    std::uintptr_t start;
    Index row_bytes;
    Index end_pixel;  // of what has been prefetched
  };
  Index rows_;                   // how far ahead to prefetch
  std::array<Array, 3> arrays_;  // the input, the output and the residual
  int count_ = 0, turn_ = 0;
};

}  // namespace tierbench
