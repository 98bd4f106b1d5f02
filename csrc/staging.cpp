#include "staging.h"

#include <algorithm>
#include <cstring>

namespace tierbench {
namespace {

constexpr Index kPaddingBytes = 1024;  // enough for narrow pixels to be padded many at a time

}  // namespace

Staging::Staging(const Problem& problem, const Layouts& kernel, bool in_place, Index block_pixels,
                 Index multiple)
    : problem_(problem),
      kernel_(kernel),
      group_values_(problem.group_channels()),
      group_bytes_(divide_up(group_values_, kernel.unit_values) * kernel.unit_bytes),
      in_place_(in_place) {
  do {
    blocks_ = Blocks(problem, block_pixels, multiple);
    lay_out();
    block_pixels = most_pixels() / 2;
  } while (scratch_bytes_ > kMostScratchBytes && block_pixels > 0);

  if (problem.padded() && !in_place) {
    const Index pixels = divide_up(kPaddingBytes, x_.pitch);
    const std::vector<Byte> values(pixels * problem.channels * problem.value_bytes() + kCacheLine,
                                   Byte(problem.pad_value));
    padding_.resize(pixels * x_.pitch + kCacheLine);
    kernel.stage(values.data(), pixels * problem.groups, group_values_, padding_.data());
    padding_.resize(pixels * x_.pitch);
  }
}

void Staging::lay_out() {
  x_ = {problem_.x, false, problem_.groups * group_bytes_};
  y_ = {problem_.y, false, x_.pitch * problem_.x.size};
  image_pitch_ = y_.pitch * problem_.y.size;
  if (in_place_) return;

  const Index height = blocks_.largest().height;
  const Index width = blocks_.largest().width;
  x_.gathered = width * problem_.x.kernel < x_.extent(width);
  y_.gathered = height * problem_.y.kernel < y_.extent(height);
  y_.pitch = x_.pitch * x_.extent(width);
  image_pitch_ = y_.pitch * y_.extent(height);
  scratch_bytes_ = image_pitch_ * blocks_.largest().images + kCacheLine;
}

Index Staging::Layout::extent(Index outputs) const {
  return gathered ? outputs * axis.kernel
                  : (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
}

Index Staging::Layout::source(Index first_output, Index position) const {
  if (gathered) position = position / axis.kernel * axis.stride + position % axis.kernel * axis.dilation;
  return first_output * axis.stride - axis.padding + position;
}

Window Staging::stage(const Block& block, const Byte* input) const {
  if (in_place_) {
    const Index origin =
        block.image * image_pitch_ + y_.source(block.y, 0) * y_.pitch + x_.source(block.x, 0) * x_.pitch;
    return {input, origin, image_pitch_, y_.steps(), x_.steps()};
  }
  static thread_local Buffer buffer;
  Byte* scratch = buffer.at_least(scratch_bytes_);
  const Index row_bytes = problem_.input_bytes(problem_.x.size * problem_.channels);
  const Byte* input_end = input + problem_.images * problem_.y.size * row_bytes;
  for (Index image = 0; image < block.images; ++image) {
    for (Index position = 0; position < y_.extent(block.height); ++position) {
      Byte* target = scratch + image * image_pitch_ + position * y_.pitch;
      const Index y = y_.source(block.y, position);
      if (y < 0 || y >= problem_.y.size) {
        pad(x_.extent(block.width), target);
      } else {
        stage_row(block, input + ((block.image + image) * problem_.y.size + y) * row_bytes, input_end,
                  target);
      }
      // A ragged step multiplies what follows by zero, which would not cancel a NaN that staging left there.
      std::memset(target + x_.extent(block.width) * x_.pitch, 0, kCacheLine);
    }
  }
  return {scratch, 0, image_pitch_, y_.steps(), x_.steps()};
}

void Staging::stage_row(const Block& block, const Byte* source, const Byte* input_end, Byte* target) const {
  const Index extent = x_.extent(block.width);
  const Index size = problem_.x.size;
  for (Index position = 0, count = 0; position < extent; position += count) {
    const Index x = x_.source(block.x, position);
    const Index left = x_.gathered ? 1 : extent - position;
    if (x < 0 || x >= size) {
      count = x < 0 ? std::min(-x, left) : left;
      pad(count, target + position * x_.pitch);
    } else {
      count = std::min(size - x, left);
      convert(source + problem_.input_bytes(x * problem_.channels), count, input_end,
              target + position * x_.pitch);
    }
  }
}

void Staging::convert(const Byte* source, Index pixels, const Byte* input_end, Byte* target) const {
  if (problem_.packed_input) return kernel_.stage_packed(source, pixels * problem_.channels, target);
  const Index groups = pixels * problem_.groups;
  const Index bytes = group_values_ * problem_.value_bytes();
  const Index safe_bytes = input_end - source - kCacheLine;
  if (groups * bytes <= safe_bytes) return kernel_.stage(source, groups, group_values_, target);
  // The kernel would read past the caller's array, so the last groups go by way of a copy.
  const Index safe = std::max<Index>(safe_bytes, 0) / bytes;
  kernel_.stage(source, safe, group_values_, target);
  static thread_local Buffer buffer;
  Byte* copy = buffer.at_least((groups - safe) * bytes + kCacheLine);
  std::memcpy(copy, source + safe * bytes, (groups - safe) * bytes);
  kernel_.stage(copy, groups - safe, group_values_, target + safe * group_bytes_);
}

void Staging::pad(Index pixels, Byte* target) const {
  const Index piece = padding_.size();
  for (Index left = pixels * x_.pitch; left > 0; left -= piece) {
    const Index bytes = std::min(left, piece);
    std::memcpy(target, padding_.data(), bytes);
    target += bytes;
  }
}

}  // namespace tierbench
