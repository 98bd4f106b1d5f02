// Narrow groups, and the depthwise windows that depthwise.cpp leaves: the loops around simd/lanewise.h.
//
// With so little arithmetic per byte, a padded copy of the input would cost a third of the time. So fp32 is
// read in place, and pixels at the border leave out the taps that fall outside. Other types are staged,
// since they must be widened anyway. Output goes in upright strips, whose input rows stay in L1.
#include <algorithm>

#include "driver.h"
#include "panels.h"
#include "staging.h"

namespace tierbench {
namespace {

constexpr Index kStripBytes = 6 << 10;  // of one input row

// Whether each window has a tap inside the input, as a kernel's loops assume.
bool never_all_padding(const Axis& axis) {
  for (Index output = 0; output < axis.outputs; ++output) {
    const TapRange taps = taps_inside(axis, output);
    if (taps.first == taps.end) return false;
  }
  return true;
}

class Lanewise final : public Driver {
 public:
  Lanewise(const Machine& machine, const Problem& problem, const LanewiseKernel& kernel)
      : machine_(machine),
        problem_(problem),
        kernel_(kernel),
        panels_(problem, kernel),
        in_place_(kernel.stage_copies && problem.channels % kernel.vector_columns == 0 &&
                  never_all_padding(problem.y) && never_all_padding(problem.x)),
        threads_(machine.useful_threads(1.0 * problem.macs() / kernel.vector_columns)),
        staging_(problem, kernel, in_place_, block_pixels(), threads_),
        strip_calls_(
            divide_up(kStripBytes, kernel.unit_bytes * problem.channels * problem.x.stride * kernel.rows)) {}

  std::string variant() const override { return kernel_.name; }
  std::string layout() const override { return panels_.layout(); }
  Index packed_bytes() const override { return panels_.bytes(); }
  std::int64_t executed_macs() const override { return problem_.macs(); }

  void pack(const Byte* weights, PackedWeights& packed) const override {
    panels_.pack(weights, packed, *machine_.pool);
  }

  void run(const PackedWeights& weights, const Operands& operands) const override {
    const auto task = [&](Index i) { run_block(weights, operands, staging_.block(i)); };
    machine_.pool->run(staging_.blocks(), task, threads_ > 1);
  }

 private:
  Index block_pixels() const {
    const Index pixel_bytes = 4 * problem_.channels * problem_.y.stride * problem_.x.stride;
    const Index fitting = std::max<Index>(machine_.l2_bytes / 2 / pixel_bytes, kernel_.rows);
    return std::min(fitting, divide_up(problem_.pixels(), threads_));
  }

  TapRange taps(const Axis& axis, Index output) const {
    return in_place_ ? taps_inside(axis, output) : TapRange{0, axis.kernel};
  }

  // Cuts a block into strips of about equal width, in each of which all pixels have the same taps across.
  void run_block(const PackedWeights& weights, const Operands& operands, const Block& block) const {
    const Window window = staging_.stage(block, operands.input);
    for (Index image = 0; image < block.images; ++image) {
      for (Index x = 0, end = 0; x < block.width;) {
        const TapRange across = taps(problem_.x, block.x + x);
        while (end < block.width && taps(problem_.x, block.x + end) == across) {
          ++end;
        }
        const Index calls = divide_up(end - x, kernel_.rows);
        const Index strip_calls = divide_up(calls, divide_up(calls, strip_calls_));
        const Index width = divide_up((end - x) * strip_calls, calls);
        run_strip(weights, operands, block, window, image, x, width);
        x += width;
      }
    }
  }

  void run_strip(const PackedWeights& weights, const Operands& operands, const Block& block,
                 const Window& window, Index image, Index first_x, Index width) const {
    alignas(kCacheLine) Byte sums[kMaxTileRows][4 * kMaxPanelColumns];
    const TapRange across = taps(problem_.x, block.x + first_x);
    const Index calls = divide_up(width, kernel_.rows);
    const Index short_count = width / calls;  // the first calls take one more, so that none is a sliver
    const Index long_calls = width % calls;
    Strip strip{};
    strip.pixel_stride = window.x.output_bytes;
    strip.across = {across.count(), window.x.tap_bytes};
    strip.kernel_width = problem_.x.kernel;
    for (Index y = 0; y < block.height; ++y) {
      const TapRange down = taps(problem_.y, block.y + y);
      const Index first_tap = down.first * problem_.x.kernel + across.first;
      strip.down = {down.count(), window.y.tap_bytes};
      for (Index call = 0, x = first_x; call < calls; ++call) {
        const int count = short_count + (call < long_calls);
        const Index pixel = block.first_pixel + (image * block.height + y) * block.width + x;
        const Byte* input = window.at(image, y, x, down.first, across.first);
        for (Index p = 0; p < panels_.count(); ++p) {
          const Panel& panel = panels_[p];
          const bool fused = fusable(problem_, kernel_) && !panel.ragged;
          const bool straight = fused || (problem_.output == Output::kSums && !panel.ragged);
          strip.fused = fused ? fused_at(problem_, operands, pixel, panel.filter) : Fused{};
          strip.input = input + kernel_.unit_bytes * panel.filter;
          strip.weights = weights.panels.data() + panel.start + first_tap * panel.step_bytes;
          strip.out = straight ? operands.output + 4 * (pixel * problem_.filters + panel.filter) : sums[0];
          strip.column_offsets = weights.column_offsets.data() + panel.column;
          strip.out_stride = straight ? 4 * problem_.filters : sizeof sums[0];
          kernel_.strip[count - 1][panel.vectors - 1](strip);
          if (straight) continue;
          machine_.finish(problem_, operands, sums[0], sizeof sums[0], pixel, count, panel.filter,
                          panel.columns);
        }
        x += count;
      }
    }
  }

  Machine machine_;
  Problem problem_;
  const LanewiseKernel& kernel_;
  Panels panels_;
  bool in_place_;
  int threads_;
  Staging staging_;
  Index strip_calls_;  // the width of a strip, in calls of the kernel
};

}  // namespace

std::unique_ptr<Driver> make_lanewise(const Machine& machine, const Problem& problem,
                                      const LanewiseKernel& kernel) {
  return std::make_unique<Lanewise>(machine, problem, kernel);
}

}  // namespace tierbench
