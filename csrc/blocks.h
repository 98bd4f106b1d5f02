// Cuts a problem's output pixels into blocks, which are the units of staging and of sharing among threads.
#pragma once

#include "buffer.h"
#include "problem.h"

namespace tierbench {

constexpr Index kMostScratchBytes = Index{4} << 20;  // for the staged input of one block

// Whole images, whole rows of one image, or part of one row: consecutive output pixels in any case.
struct Block {
  Index image, images;
  Index y, height;
  Index x, width;
  Index first_pixel;

  Index pixels() const { return images * height * width; }
};

class Blocks {
 public:
  Blocks() = default;
  // Blocks have about `block_pixels` pixels, and their number is a multiple of `multiple` where that fits.
  Blocks(const Problem& problem, Index block_pixels, Index multiple);

  Index count() const { return images_.parts * y_.parts * x_.parts; }
  Block operator[](Index index) const;
  // No block is larger than this one along any axis.
  Block largest() const { return {0, images_.longest(), 0, y_.longest(), 0, x_.longest(), 0}; }

 private:
  struct Cut {
    Index total = 1, parts = 1;

    Index longest() const { return divide_up(total, parts); }
  };
  Cut images_, y_, x_;
};

}  // namespace tierbench
