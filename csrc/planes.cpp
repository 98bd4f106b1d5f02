#include "planes.h"

#include <algorithm>
#include <cstring>

namespace tierbench {
namespace {

// Staging a cache line takes about as long as multiplying this many by a vector of weights.
constexpr Index kStagingCost = 4;
// With more vectors of weights than this, an input is read often enough to repay a copy that loads faster.
constexpr Index kMostVectorsInPlace = 8;

}  // namespace

Planes::Fold::Fold(const Axis& axis, Index tap_count, bool shared) {
  for (Index tap = 0; tap < tap_count; ++tap) {
    const Index distance = tap * axis.dilation;
    const auto plane = std::find_if(phases.begin(), phases.end(), [&](Index phase) {
      return shared && (distance - phase) % axis.stride == 0;
    });
    const Index index = plane - phases.begin();
    if (plane == phases.end()) phases.push_back(distance);
    taps.push_back({index, (distance - phases[index]) / axis.stride});
    margin = std::max(margin, taps.back().shift);
  }
}

Planes::Planes(const Problem& problem, const MatrixKernel& kernel, const Panels& panels, const Block& typical)
    : problem_(problem),
      kernel_(kernel),
      spread_(problem.packed_input ? kernel.spread_packed : kernel.spread),
      pixel_bytes_(problem.group_channels() * kernel.unit_bytes),
      run_pixels_(pixel_bytes_ % kCacheLine == 0 ? 1 : panels.run_taps()),
      run_steps_(divide_up(run_pixels_ * pixel_bytes_, kCacheLine)),
      steps_(panels.steps()),
      vectors_(panels.columns() / kernel.vector_columns),
      padding_(run_pixels_ * pixel_bytes_, Byte(problem.pad_value)) {
  const auto share = [&](int axes) {
    y_ = Fold(problem.y, problem.y.kernel, axes > 0);
    x_ = Fold(problem.x, problem.x.kernel / run_pixels_, axes > 1);
    return cost(typical);
  };
  const double costs[] = {share(0), share(1), share(2)};
  share(std::min_element(costs, costs + 3) - costs);
}

Index Planes::positions(const Block& block) const {
  const Index lines = block.images * (block.height + y_.margin) - y_.margin;
  return lines * (block.width + x_.margin) - x_.margin;
}

// An odd number of cache lines spreads the slabs over all of L1's sets.
Index Planes::slab_bytes(const Block& block) const {
  const Index margins = y_.margin * (block.width + x_.margin) + x_.margin;
  return ((std::max<Index>(positions(block), kernel_.rows) + margins) | 1) * kCacheLine;
}

double Planes::cost(const Block& block) const {
  return 1.0 * round_up(positions(block), kMatrixRows) * steps_ * vectors_ +
         kStagingCost * staged_bytes(block) / kCacheLine;
}

bool Planes::reads_in_place(const Block& block, const Byte* input) const {
  const bool aligned =
      pixel_bytes_ % kCacheLine == 0 && reinterpret_cast<std::uintptr_t>(input) % kCacheLine == 0;
  return problem_.pointwise() && aligned && !problem_.packed_input && block.pixels() >= kernel_.rows &&
         vectors_ / problem_.groups <= kMostVectorsInPlace;
}

Positions Planes::stage(const Block& block, const Byte* input) const {
  static thread_local Buffer planes, offsets;
  Index* const step_offsets = offsets.at_least<Index>(steps_ * sizeof(Index));
  const Index per_line = block.width + x_.margin;
  const Index lines = block.height + y_.margin;
  const bool in_place = reads_in_place(block, input);
  const Index slab = in_place ? kCacheLine : slab_bytes(block);
  const Index group_bytes = run_steps_ * slab;
  const Index plane_bytes = problem_.groups * group_bytes;

  Index* next = step_offsets;
  for (const Fold::Tap& y : y_.taps) {
    for (const Fold::Tap& x : x_.taps) {
      const Index plane = y.plane * x_.planes() + x.plane;
      for (Index step = 0; step < run_steps_; ++step) {
        *next++ = plane * plane_bytes + step * slab + (y.shift * per_line + x.shift) * kCacheLine;
      }
    }
  }
  Positions found{nullptr,  kCacheLine,       group_bytes,     step_offsets,
                  per_line, lines * per_line, positions(block)};
  if (in_place) {
    found.stride = plane_bytes;
    found.base = input + block.first_pixel * plane_bytes;
    return found;
  }

  Byte* const scratch = planes.at_least(staged_bytes(block));
  const Index row_bytes = problem_.input_bytes(problem_.x.size * problem_.channels);
  for (Index image = 0; image < block.images; ++image) {
    for (Index line = 0; line < lines; ++line) {
      Byte* target = scratch + (image * lines + line) * per_line * kCacheLine;
      for (const Index y_phase : y_.phases) {
        const Index y = problem_.y.source(block.y + line, 0) + y_phase;
        const bool inside = 0 <= y && y < problem_.y.size;
        const Byte* row =
            inside ? input + ((block.image + image) * problem_.y.size + y) * row_bytes : nullptr;
        for (const Index x_phase : x_.phases) {
          stage_line(row, problem_.x.source(block.x, 0) + x_phase, per_line, target, slab);
          target += plane_bytes;
        }
      }
    }
  }
  found.base = scratch;
  return found;
}

// Stages `count` positions of one plane. `row` is null if it lies outside the image.
void Planes::stage_line(const Byte* row, Index first_x, Index count, Byte* target, Index slab) const {
  const Axis& axis = problem_.x;
  const Index bytes = run_pixels_ * pixel_bytes_;
  for (Index done = 0, rows = 0; done < count; done += rows) {
    const Index x = first_x + done * axis.stride;
    const Index room = axis.size - (x + run_pixels_);
    const bool inside = row && x >= 0 && room >= 0;
    const bool outside = !row || x + run_pixels_ <= 0 || x >= axis.size;
    rows = inside ? std::min(count - done, room / axis.stride + 1) : (row ? 1 : count);
    for (Index group = 0; group < problem_.groups; ++group) {
      Byte* to = target + done * kCacheLine + group * run_steps_ * slab;
      if (inside) {
        const Byte* from =
            row + problem_.input_bytes(x * problem_.channels + group * problem_.group_channels());
        spread_({from, problem_.input_bytes(axis.stride * problem_.channels), rows, bytes, to, slab});
      } else if (outside) {
        kernel_.spread({padding_.data(), 0, rows, bytes, to, slab});
      } else {
        stage_border(row, x, to, slab);
      }
    }
  }
}

// Stages a position whose pixels, from `x` on, are partly inside the image and partly padding.
void Planes::stage_border(const Byte* row, Index x, Byte* target, Index slab) const {
  static thread_local Buffer buffer;
  const Index bytes = run_pixels_ * pixel_bytes_;
  Byte* run = buffer.at_least(bytes + kCacheLine);
  const Index before = std::max<Index>(-x, 0) * pixel_bytes_;
  const Index end = std::min(problem_.x.size - x, run_pixels_) * pixel_bytes_;
  const Byte* source = row + problem_.input_bytes(std::max<Index>(x, 0) * problem_.channels);
  spread_({source, 0, 1, end - before, run + before, kCacheLine});
  std::memset(run, problem_.pad_value, before);
  std::memset(run + end, problem_.pad_value, bytes - end);
  kernel_.spread({run, 0, 1, bytes, target, slab});
}

}  // namespace tierbench
