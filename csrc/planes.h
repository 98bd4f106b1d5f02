// Lays out the input under a block of output pixels for a matrix unit, which loads evenly spaced rows.
//
// The input is copied into planes of positions, with one position for each output pixel, in order. A position
// holds 64 bytes, so a pixel with more channels takes several slabs of its plane. Taps that are a whole
// number of strides apart can share a plane, which they read at different shifts: a 3x3 convolution of stride
// 1 then copies its input once, and not nine times. A shared plane has a margin at the end of each line and
// each image. The unit multiplies those positions too, and their sums are dropped.
#pragma once

#include <vector>

#include "blocks.h"
#include "panels.h"

namespace tierbench {

// Where a block's positions lie, in scratch or in the caller's array.
struct Positions {
  const Byte* base;
  Index stride;               // from one position to the next
  Index group_bytes;          // from one group's channels to the next group's
  const Index* step_offsets;  // of each step of the sum, from a position
  Index per_line, per_image;  // margins included
  Index count;                // up to the last that is an output pixel
};

class Planes {
 public:
  // Taps share planes along the axes where that costs the least time on a block of this shape.
  Planes(const Problem& problem, const MatrixKernel& kernel, const Panels& panels, const Block& typical);

  Index positions(const Block& block) const;
  Index staged_bytes(const Block& block) const { return slabs() * slab_bytes(block); }
  // An estimate for staging and multiplying a block, in units of the time that one row takes for one step.
  double cost(const Block& block) const;

  // Valid until this thread stages another block. At least a full tile's positions can be read.
  Positions stage(const Block& block, const Byte* input) const;

 private:
  // How the taps along one axis are divided among planes.
  struct Fold {
    struct Tap {
      Index plane, shift;
    };
    std::vector<Tap> taps;
    std::vector<Index> phases;  // for each plane, its first tap's distance from the window's start
    Index margin = 0;

    Fold() = default;
    Fold(const Axis& axis, Index tap_count, bool shared);
    Index planes() const { return phases.size(); }
  };

  Index slabs() const { return y_.planes() * x_.planes() * problem_.groups * run_steps_; }
  Index slab_bytes(const Block& block) const;
  bool reads_in_place(const Block& block, const Byte* input) const;
  void stage_line(const Byte* row, Index first_x, Index count, Byte* target, Index slab) const;
  void stage_border(const Byte* row, Index x, Byte* target, Index slab) const;

  Problem problem_;
  const MatrixKernel& kernel_;
  void (*spread_)(const Spread&);
  Index pixel_bytes_;  // of one group, as the unit reads it
  Index run_pixels_;  // in one position: a row of taps lies side by side where pixels do not fill whole steps
  Index run_steps_;
  Index steps_;
  Index vectors_;  // of weights, in one step of all the panels
  Fold y_, x_;
  std::vector<Byte> padding_;  // one position of the pad value
};

}  // namespace tierbench
