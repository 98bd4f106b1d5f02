// Lays out the input under a block of output pixels, in place of an im2col matrix.
//
// The input pixels under a block are converted once into a padded window in scratch memory. Every output
// pixel's taps then lie at the same offsets from its own row pointer, so a convolution costs one copy of its
// input, not one per tap. Input that needs neither padding nor conversion is read where it lies.
#pragma once

#include <vector>

#include "blocks.h"

namespace tierbench {

// Where a block's input lies, in scratch or in the caller's array.
struct Window {
  struct Steps {
    Index output_bytes, tap_bytes;
  };
  const Byte* base;
  Index origin;  // of the first pixel's first tap; negative where an input read in place is padded
  Index image_bytes;
  Steps y, x;

  // Output positions count from the block's corner.
  const Byte* at(Index image, Index row, Index column, Index tap_row = 0, Index tap_column = 0) const {
    return base + (origin + image * image_bytes + row * y.output_bytes + column * x.output_bytes +
                   tap_row * y.tap_bytes + tap_column * x.tap_bytes);
  }
};

class Staging {
 public:
  // The last two arguments are those of Blocks. A block is smaller if its input would not fit in scratch.
  Staging(const Problem& problem, const Layouts& kernel, bool in_place, Index block_pixels, Index multiple);

  Index blocks() const { return blocks_.count(); }
  bool in_place() const { return in_place_; }
  Index most_pixels() const { return blocks_.largest().pixels(); }
  Block block(Index index) const { return blocks_[index]; }

  Index group_bytes() const { return group_bytes_; }
  Index tap_offset(Index y, Index x) const { return y * y_.steps().tap_bytes + x * x_.steps().tap_bytes; }

  // Valid until this thread stages another block. A kernel may read up to a cache line past staged pixels.
  Window stage(const Block& block, const Byte* input) const;

 private:
  // How one axis is laid out in scratch. Where strides or dilations leave gaps, only the taps are gathered.
  struct Layout {
    Axis axis;
    bool gathered;
    Index pitch;  // bytes from one position to the next

    Index extent(Index outputs) const;
    Index source(Index first_output, Index position) const;
    Window::Steps steps() const {
      return {pitch * (gathered ? axis.kernel : axis.stride), pitch * (gathered ? 1 : axis.dilation)};
    }
  };

  void lay_out();
  // Staging goes strictly forwards, since each conversion may spoil the cache line that follows it.
  void stage_row(const Block& block, const Byte* source, const Byte* input_end, Byte* target) const;
  void convert(const Byte* source, Index pixels, const Byte* input_end, Byte* target) const;
  void pad(Index pixels, Byte* target) const;

  Problem problem_;
  const Layouts& kernel_;
  Index group_values_;
  Index group_bytes_;
  bool in_place_;
  Blocks blocks_;
  Layout y_{}, x_{};
  Index image_pitch_ = 0;
  Index scratch_bytes_ = 0;
  std::vector<Byte> padding_;  // some staged pixels of the pad value
};

}  // namespace tierbench
