// The common depthwise convolutions: the loops around the kernels of simd/depthwise.h.
//
// Output goes in upright strips of some pixels by some channels, whose input rows stay in L1. With so little
// arithmetic per byte, a padded copy of fp32 input would cost a third of the time, so it is read in place.
// Other types are staged a strip's row at a time, in a ring of as many rows as a window has.
#include <algorithm>

#include "driver.h"

namespace tierbench {
namespace {

constexpr Index kStripBytes = 6 << 10;  // of one row of input
constexpr Index kStripChannels = 128;
constexpr Index kBatchBytes = 8 << 10;  // of sums that wait for the epilogue
constexpr Index kChannelUnit = 32;      // whole vectors, and whole words of a packed output

// Whether the windows have no gaps, and at most half of each is padding.
bool dense(const Axis& axis) {
  return axis.dilation == 1 && axis.kernel <= kMaxDepthwiseTaps && axis.padding <= axis.kernel / 2 &&
         axis.source(axis.outputs - 1, axis.kernel - 1) < axis.size + axis.kernel / 2;
}

// A range of rows, pixels or channels.
struct Span {
  Index first, count;

  Index end() const { return first + count; }
};

class Depthwise final : public Driver {
 public:
  Depthwise(const Machine& machine, const Problem& problem, const LanewiseKernel& kernel)
      : machine_(machine),
        problem_(problem),
        kernel_(kernel),
        in_place_(kernel.stage_copies),
        vector_bytes_(kernel.depthwise.weight_bytes(problem.y.kernel, problem.x.kernel, problem.x.stride)),
        threads_(machine.useful_threads(1.0 * problem.macs() / kernel.vector_columns)),
        channel_parts_(
            divide_up(std::max<Index>(problem.channels / kChannelUnit, 1), kStripChannels / kChannelUnit)) {
    const int width = best_width();
    block_pixels_ = kernel.depthwise.pixels[width];
    run_row_ = kernel.depthwise.row[problem.x.kernel / 2 - 1][problem.x.stride - 1][width];
    for (Index part = 0; part < channel_parts_; ++part) {
      pitch_ = std::max(pitch_, 4 * round_up(channel_part(part).count, kernel.vector_columns));
    }
    // A last strip also takes what is left over of a block, so there must be room for one more.
    const Index blocks = divide_up(problem.x.outputs, block_pixels_);
    const Index fitting = std::min<Index>(divide_up(kStripBytes, pitch_ * problem.x.stride * block_pixels_),
                                          kMostFinishRows / block_pixels_ - 1);
    strip_pixels_ = divide_up(blocks, divide_up(blocks, fitting)) * block_pixels_;
    staged_row_bytes_ = in_place_ ? 0 : inputs_under(strip_pixels_ + block_pixels_) * pitch_;
    sums_bytes_ = kBatchBytes + (strip_pixels_ + block_pixels_) * pitch_;
  }

  std::string variant() const override { return kernel_.name; }
  std::string layout() const override {
    return "depthwise " + layout_name(kernel_.name, problem_, problem_.x.stride);
  }
  Index packed_bytes() const override { return vectors() * vector_bytes_; }
  std::int64_t executed_macs() const override { return problem_.macs(); }

  void pack(const Byte* weights, PackedWeights& packed) const override {
    packed.layout = layout();
    Byte* target = packed.panels.at_least(packed_bytes());
    const Index lanes = kernel_.vector_columns;
    for (Index vector = 0; vector < vectors(); ++vector) {
      const Index channel = std::min(vector * lanes, problem_.channels - lanes);
      kernel_.depthwise.pack(weights + channel * problem_.value_bytes(),
                             problem_.channels * problem_.value_bytes(), problem_.y.kernel, problem_.x.kernel,
                             problem_.x.stride, target + vector * vector_bytes_);
    }
  }

  void run(const PackedWeights& weights, const Operands& operands) const override {
    const Index rows = problem_.images * problem_.y.outputs;
    const Index shares = std::min<Index>(rows, threads_);
    const auto task = [&](Index i) {
      const Index share = i / channel_parts_;
      const Index end = share_start(rows, shares, share + 1);
      for (Index row = share_start(rows, shares, share); row < end;) {
        const Index y = row % problem_.y.outputs;
        const Index height = std::min(end - row, problem_.y.outputs - y);
        run_rows(weights, operands, row / problem_.y.outputs, {y, height}, channel_part(i % channel_parts_));
        row += height;
      }
    };
    machine_.pool->run(shares * channel_parts_, task, threads_ > 1);
  }

 private:
  Index vectors() const { return divide_up(problem_.channels, kernel_.vector_columns); }
  Index inputs_under(Index pixels) const { return (pixels - 1) * problem_.x.stride + problem_.x.kernel; }

  // The last part also takes the channels beyond whole units.
  Span channel_part(Index part) const {
    const auto start = [&](Index i) {
      if (i == channel_parts_) return problem_.channels;
      return share_start(problem_.channels / kChannelUnit, channel_parts_, i) * kChannelUnit;
    };
    return {start(part), start(part + 1) - start(part)};
  }

  // The block that covers a row at the least cost. Starting one costs about as much as two pixels.
  int best_width() const {
    const int* pixels = kernel_.depthwise.pixels;
    const auto cost = [&](int i) { return divide_up(problem_.x.outputs, pixels[i]) * (pixels[i] + 2); };
    int best = 0;
    for (int i = 1; i < kDepthwiseWidths; ++i) {
      if (cost(i) < cost(best) && (!in_place_ || pixels[i] <= problem_.x.outputs)) best = i;
    }
    return best;
  }

  void run_rows(const PackedWeights& weights, const Operands& operands, Index image, Span rows,
                Span channels) const {
    for (Index x = 0, width = 0; x < problem_.x.outputs; x += width) {
      const Index left = problem_.x.outputs - x;
      width = left < strip_pixels_ + block_pixels_ ? left : strip_pixels_;
      run_strip(weights, operands, image, rows, {x, width}, channels);
    }
  }

  const Byte* input_at(const Operands& operands, Index image, Index y, Index x, Index channel) const {
    const Index pixel = (image * problem_.y.size + y) * problem_.x.size + x;
    return operands.input + (pixel * problem_.channels + channel) * problem_.value_bytes();
  }

  void stage_row(const Operands& operands, Index image, Index y, Span inputs, Span channels,
                 Byte* target) const {
    DepthwiseStage job{};
    if (y >= 0 && y < problem_.y.size) {
      job.first_inside = std::max<Index>(-inputs.first, 0);
      job.end_inside = std::min(inputs.count, problem_.x.size - inputs.first);
      job.source = input_at(operands, image, y, inputs.first + job.first_inside, channels.first);
    }
    job.source_stride = problem_.channels * problem_.value_bytes();
    job.source_end = input_at(operands, problem_.images, 0, 0, 0);
    job.pixels = inputs.count;
    job.channels = channels.count;
    job.pad_value = problem_.pad_value;
    job.target = target;
    job.pitch = pitch_;
    kernel_.depthwise.stage(job);
  }

  void run_strip(const PackedWeights& weights, const Operands& operands, Index image, Span rows, Span pixels,
                 Span channels) const {
    static thread_local Buffer scratch;
    const Axis& down = problem_.y;
    Byte* const sums = scratch.at_least(sums_bytes_ + down.kernel * staged_row_bytes_);
    const Byte* const first_weights =
        weights.panels.data() + channels.first / kernel_.vector_columns * vector_bytes_;
    const Index row_weight_bytes = vector_bytes_ / down.kernel;  // where the input is read in place

    DepthwiseRow job{};
    job.pixels = in_place_ ? pixels.count : round_up(pixels.count, block_pixels_);
    const Span inputs{problem_.x.source(pixels.first, 0), inputs_under(job.pixels)};
    job.first_input = in_place_ ? inputs.first : 0;
    job.inputs = in_place_ ? problem_.x.size : inputs.count;
    job.pitch = in_place_ ? 4 * problem_.channels : pitch_;
    job.channels = channels.count;
    job.weights = first_weights;
    job.weight_stride = vector_bytes_;
    job.row_count = down.kernel;
    job.integer = problem_.integer();

    // Overlapping vectors and blocks store some outputs twice, and a residual may be the output itself.
    const bool fused = fusable(problem_, kernel_) && !operands.residual;
    const bool straight = job.pixels == pixels.count && (fused || problem_.output == Output::kSums);
    if (straight && fused) job.fused = fused_at(problem_, operands, 0, channels.first);
    job.out_stride = straight ? 4 * problem_.filters : pitch_;

    Byte* ring[kMaxDepthwiseTaps];
    for (Index tap = 0; tap < down.kernel; ++tap) {
      ring[tap] = sums + sums_bytes_ + tap * staged_row_bytes_;
    }
    Index oldest = 0;   // in the ring
    Index waiting = 0;  // pixels of sums
    for (Index y = rows.first; y < rows.end(); ++y) {
      if (in_place_) {
        const TapRange taps = taps_inside(down, y);
        for (Index tap = taps.first; tap < taps.end; ++tap) {
          job.rows[tap - taps.first] = input_at(operands, image, down.source(y, tap), 0, channels.first);
        }
        job.row_count = taps.count();
        job.weights = first_weights + taps.first * row_weight_bytes;
      } else {
        const Index kept = y == rows.first ? 0 : std::max<Index>(down.kernel - down.stride, 0);
        for (Index tap = kept; tap < down.kernel; ++tap) {
          stage_row(operands, image, down.source(y, tap), inputs, channels, ring[oldest]);
          if (++oldest == down.kernel) oldest = 0;
        }
        for (Index tap = 0, slot = oldest; tap < down.kernel; ++tap) {
          job.rows[tap] = ring[slot];
          if (++slot == down.kernel) slot = 0;
        }
      }
      const Index pixel = (image * down.outputs + y) * problem_.x.outputs + pixels.first;
      job.out = straight ? operands.output + 4 * (pixel * problem_.filters + channels.first)
                         : sums + waiting * pitch_;
      run_row_(job);
      if (straight) continue;

      // Whole rows follow one another in the output, so they can share a call of the epilogue.
      waiting += pixels.count;
      const Index more = waiting + pixels.count;
      const bool room = more <= kMostFinishRows && more * pitch_ <= kBatchBytes;
      if (room && pixels.count == problem_.x.outputs && y + 1 < rows.end()) continue;
      machine_.finish(problem_, operands, sums, pitch_, pixel + pixels.count - waiting, waiting,
                      channels.first, channels.count);
      waiting = 0;
    }
  }

  Machine machine_;
  Problem problem_;
  const LanewiseKernel& kernel_;
  bool in_place_;
  Index vector_bytes_;  // of the packed weights of one vector of channels
  int threads_;
  Index channel_parts_;
  Index block_pixels_;
  void (*run_row_)(const DepthwiseRow&);
  Index pitch_ = 0;  // bytes per pixel, of staged input and of sums
  Index strip_pixels_;
  Index staged_row_bytes_;
  Index sums_bytes_;
};

}  // namespace

std::unique_ptr<Driver> make_depthwise(const Machine& machine, const Problem& problem,
                                       const LanewiseKernel& kernel) {
  const Axis& x = problem.x;
  if (problem.group_channels() != 1 || problem.channels < kernel.vector_columns || problem.packed_input ||
      !dense(problem.y) || !dense(x) || x.kernel < 3 || x.kernel % 2 == 0 || x.stride > 2 ||
      x.outputs < kernel.depthwise.pixels[0]) {
    return nullptr;
  }
  return std::make_unique<Depthwise>(machine, problem, kernel);
}

}  // namespace tierbench
