// Chooses what the tiles prefetch. A core reads from beyond L2 far more slowly than it multiplies, so each
// tile brings in a little of what later ones need.
//
// No tile may prefetch past the end of an array. The TLB never holds a page that is not mapped, so each such
// prefetch walks the page tables, which in a virtual machine takes as long as ten steps.
#pragma once

#include <algorithm>
#include <array>

#include "buffer.h"
#include "problem.h"

namespace tierbench {

// Shares out the prefetching of `bytes` among tiles that take `steps` steps in all.
class Sweep {
 public:
  // Where a step has an even number of cache lines, it goes through both halves at once: a Xeon reads two
  // streams a fifth faster than one.
  Sweep(const void* start, Index bytes, Index steps, Index step_bytes)
      : start_(reinterpret_cast<std::uintptr_t>(start)) {
    sparse_ = bytes <= steps * kCacheLine;
    const bool halves = !sparse_ && step_bytes % (2 * kCacheLine) == 0;
    length_ = std::max<Index>(bytes - step_bytes, 0) / (halves ? 2 : 1);
    gap_ = halves ? length_ : 0;
    stride_ = divide_up(length_, steps);
  }

  // For the next tile. The stride is rounded up, so the last tiles start early rather than end late.
  Prefetch next(Index steps) {
    const Index at = std::min(done_, length_ - (steps - 1) * stride_);
    done_ += steps * stride_;
    return {start_ + at, stride_, gap_, sparse_};
  }

 private:
  std::uintptr_t start_;
  Index length_, gap_, stride_;
  bool sparse_;
  Index done_ = 0;
};

// Weights that stay in L2 need no prefetch, so the tiles take turns at the arrays with a row for each pixel.
class RowsAhead {
 public:
  static constexpr Index kLeastSteps = 64;  // a shorter call loses more to the bookkeeping than it gains

  RowsAhead(Index call_rows, Index pixels) : rows_(2 * call_rows), pixels_(pixels) {}

  // An array that is read `lead` rows before the tiles get there is prefetched that much earlier.
  void add(const Byte* start, Index row_bytes, Index lead = 0) {
    if (start) arrays_[count_++] = {start, row_bytes, lead, 0};
  }

  // For a call whose rows end at `end_pixel`.
  Prefetch next(Index end_pixel, Index steps, Index step_bytes) {
    Array& array = arrays_[turn_];
    turn_ = turn_ + 1 == count_ ? 0 : turn_ + 1;
    end_pixel += array.lead;
    const Index first = std::min(std::max(array.end_pixel, end_pixel), pixels_ - 1);
    array.end_pixel = std::min(end_pixel + rows_, pixels_);
    const Index bytes = (array.end_pixel - first) * array.row_bytes;
    return Sweep(array.start + first * array.row_bytes, bytes, steps, step_bytes).next(steps);
  }

 private:
  struct Array {
    const Byte* start;
    Index row_bytes;
    Index lead;
    Index end_pixel;  // of what has been prefetched
  };
  Index rows_;  // how far ahead to prefetch
  Index pixels_;
  std::array<Array, 3> arrays_;  // the input, the output and the residual
  int count_ = 0, turn_ = 0;
};

}  // namespace tierbench
