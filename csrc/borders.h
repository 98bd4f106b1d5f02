// Sorts a convolution's output pixels into zones, by which of their taps fall inside the image.
//
// A tile whose pixels are all of one zone leaves out the other taps: a sixth of the work of a 3x3 on an image
// of 7x7. What they would have added to an integer sum is the same for the whole zone, so it is worked out
// when the weights are packed, and each zone has column offsets of its own.
#pragma once

#include <string>
#include <vector>

#include "panels.h"

namespace tierbench {

// Consecutive outputs of one axis whose windows have the same taps inside the input.
struct Span {
  Index first, end;
  TapRange taps;  // a window that lies wholly in the padding keeps its first tap, as a kernel needs one
  bool inside;
};

struct Zone {
  Span down, across;
};

class Borders {
 public:
  Borders(const Problem& problem, const MicroKernel& kernel, const Panels& panels);

  // The first takes every tap, and has no pixels of its own. The others cover the output.
  const std::vector<Zone>& zones() const { return zones_; }
  // Whether a pixel is right only in its own zone. A bit cannot hold zero, so zero padding is staged as +1.
  bool mandatory() const { return mandatory_; }
  // Whether the weights are packed with offsets for each tap, which offset_zones then turns into the zones'.
  bool has_offsets() const { return kernel_.has_column_offsets && problem_.padded(); }

  void offset_zones(const Byte* weights, PackedWeights& packed) const;
  // What the zones add to the name of the weights' layout.
  std::string layout() const;

 private:
  const Problem& problem_;
  const MicroKernel& kernel_;
  const Panels& panels_;
  bool mandatory_;
  std::vector<Zone> zones_;
};

}  // namespace tierbench
