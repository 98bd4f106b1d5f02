#include "staging.h"

#include <algorithm>
#include <cstring>

namespace tierbench {
namespace {

constexpr Index kPaddingBytes = 1024;  // enough for narrow pixels to be padded many at a time
constexpr Index kNarrowValues = 16;    // in a group; wider ones repay a call each
constexpr Index kSpreadBytes = 1024;

}  // namespace

Staging::Staging(const Problem& problem, const Layouts& kernel, bool in_place, Index block_pixels,
                 Index multiple)
    : problem_(problem),
      kernel_(kernel),
      group_bytes_(divide_up(problem.group_channels(), kernel.unit_values) * kernel.unit_bytes),
      in_place_(in_place) {
  do {
    blocks_ = Blocks(problem, block_pixels, multiple);
    lay_out();
    block_pixels = most_pixels() / 2;
  } while (scratch_bytes_ > kMostScratchBytes && block_pixels > 0);

  if (problem.padded() && !in_place) {
    const Index pixels = divide_up(kPaddingBytes, x_.pitch);
    const std::vector<Byte> values(pixels * problem.channels * problem.value_bytes(),
                                   Byte(problem.pad_value));
    padding_.resize(pixels * x_.pitch);
    convert_plain(values.data(), pixels, padding_.data());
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
  for (Index image = 0; image < block.images; ++image) {
    for (Index position = 0; position < y_.extent(block.height); ++position) {
      Byte* target = scratch + image * image_pitch_ + position * y_.pitch;
      const Index y = y_.source(block.y, position);
      if (y < 0 || y >= problem_.y.size) {
        pad(x_.extent(block.width), target);
      } else {
        stage_row(block, input + ((block.image + image) * problem_.y.size + y) * row_bytes, target);
      }
      // A ragged step multiplies what follows by zero, which would not cancel a NaN left by an earlier call.
      std::memset(target + x_.extent(block.width) * x_.pitch, 0, kCacheLine);
    }
  }
  return {scratch, 0, image_pitch_, y_.steps(), x_.steps()};
}

void Staging::stage_row(const Block& block, const Byte* source, Byte* target) const {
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
      convert(source + problem_.input_bytes(x * problem_.channels), count, target + position * x_.pitch);
    }
  }
}

void Staging::convert(const Byte* source, Index pixels, Byte* target) const {
  if (problem_.packed_input) return kernel_.stage_packed(source, pixels * problem_.channels, target);
  convert_plain(source, pixels, target);
}

void Staging::convert_plain(const Byte* source, Index pixels, Byte* target) const {
  const Index values = problem_.group_channels();
  if (values % kernel_.unit_values == 0) return kernel_.stage(source, pixels * problem_.channels, target);
  // Each group is filled up to whole units with zeros. Narrow groups are filled first, and go many at a time.
  const Index groups = pixels * problem_.groups;
  const Index bytes = values * problem_.value_bytes();
  const Index filled = round_up(values, kernel_.unit_values);
  const Index filled_bytes = filled * problem_.value_bytes();
  if (values > kNarrowValues) {
    for (Index i = 0; i < groups; ++i) {
      kernel_.stage(source + i * bytes, values, target + i * group_bytes_);
    }
    return;
  }
  Byte spread[kSpreadBytes] = {};
  for (Index first = 0, count = 0; first < groups; first += count) {
    count = std::min(groups - first, kSpreadBytes / filled_bytes);
    for (Index byte = 0; byte < bytes; ++byte) {
      for (Index i = 0; i < count; ++i) {
        spread[i * filled_bytes + byte] = source[(first + i) * bytes + byte];
      }
    }
    kernel_.stage(spread, count * filled, target + first * group_bytes_);
  }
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
