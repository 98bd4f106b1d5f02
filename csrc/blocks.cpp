#include "blocks.h"

#include <algorithm>

namespace tierbench {

Blocks::Blocks(const Problem& problem, Index block_pixels, Index multiple)
    : images_{problem.images, problem.images}, y_{problem.y.outputs}, x_{problem.x.outputs} {
  // Cuts `total` items of `size` pixels, of which there are `others` such sets.
  const auto parts = [&](Index total, Index size, Index others) {
    const Index needed = divide_up(total, block_pixels / size);
    return std::min(total, others % multiple == 0 ? needed : round_up(needed, multiple));
  };
  if (block_pixels < x_.total) {
    y_.parts = y_.total;
    x_.parts = parts(x_.total, 1, images_.total * y_.total);
  } else if (block_pixels < y_.total * x_.total) {
    y_.parts = parts(y_.total, x_.total, images_.total);
  } else if (!problem.weights_per_image) {
    images_.parts = parts(images_.total, y_.total * x_.total, 1);
  }
}

Block Blocks::operator[](Index index) const {
  Block block{};
  const auto take = [&](const Cut& cut, Index& first, Index& count) {
    first = share_start(cut.total, cut.parts, index % cut.parts);
    count = share_start(cut.total, cut.parts, index % cut.parts + 1) - first;
    index /= cut.parts;
  };
  take(x_, block.x, block.width);
  take(y_, block.y, block.height);
  take(images_, block.image, block.images);
  block.first_pixel = (block.image * y_.total + block.y) * x_.total + block.x;
  return block;
}

}  // namespace tierbench
