// An int8 product of fp32 inputs, which it quantizes as ONNX's DynamicQuantizeLinear does.
//
// The input's scale and zero point are folded into the epilogue's scale and bias on each call. A zero point
// that changes cannot be packed with the weights as their padding, so the quantized image is padded here.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "driver.h"

namespace tierbench {
namespace {

// The same product of int8 inputs that hold their own padding.
Problem after_quantizing(Problem problem) {
  for (Axis* axis : {&problem.y, &problem.x}) {
    const Index end = axis->source(axis->outputs - 1, axis->kernel - 1) + 1;
    axis->size = std::exchange(axis->padding, 0) + std::max(axis->size, end);
  }
  problem.quantizes_input = false;
  if (problem.output == Output::kSums) problem.output = Output::kFloat;
  return problem;
}

struct Scratch {
  Buffer codes;
  std::vector<Range> ranges;
  std::vector<float> scale, bias, input_sums;
};

class Dynamic final : public Driver {
 public:
  Dynamic(const Machine& machine, const Problem& problem)
      : machine_(machine),
        problem_(problem),
        padded_(after_quantizing(problem)),
        product_(make_driver(machine, padded_)),
        pixels_(problem.images * problem.y.size * problem.x.size),
        parts_(std::min<Index>(pixels_, machine.useful_threads(1.0 * pixels_ * problem.channels / 8))) {}

  std::string variant() const override { return product_->variant() + ", quantizing"; }
  std::string layout() const override { return product_->layout() + " quantizing"; }
  Index packed_bytes() const override { return product_->packed_bytes(); }
  std::int64_t executed_macs() const override { return product_->executed_macs(); }

  void pack(const Byte* weights, PackedWeights& packed) const override {
    product_->pack(weights, packed);
    packed.layout = layout();
    packed.column_sums.assign(problem_.filters, 0);
    for (Index k = 0; k < problem_.taps() * problem_.group_channels(); ++k) {
      const auto* row = reinterpret_cast<const std::int8_t*>(weights) + k * problem_.filters;
      std::transform(row, row + problem_.filters, packed.column_sums.begin(), packed.column_sums.begin(),
                     std::plus<>());
    }
  }

  void run(const PackedWeights& weights, const Operands& given) const override {
    static thread_local Scratch thread_scratch;
    Scratch& scratch = thread_scratch;
    const auto* input = reinterpret_cast<const float*>(given.input);
    const Range range = range_of(input, scratch);
    const float step = range.high > range.low ? (range.high - range.low) / 255 : 1;
    const bool usable = range.finite && std::isfinite(step) && step > 0;
    const int zero = usable ? std::min(std::rint(-range.low / step), 255.0f) - 128 : 0;
    quantize(input, usable ? step : 1, zero, given.weight_zeros, scratch);

    scratch.scale.resize(problem_.filters);
    scratch.bias.resize(problem_.filters);
    for (Index n = 0; n < problem_.filters; ++n) {
      scratch.scale[n] = (range.finite ? step : NAN) * (given.scale ? given.scale[n] : 1);
      scratch.bias[n] = (given.bias ? given.bias[n] : 0) - scratch.scale[n] * zero * weights.column_sums[n];
    }
    Operands operands = given;
    operands.input = scratch.codes.data();
    operands.scale = scratch.scale.data();
    operands.bias = scratch.bias.data();
    operands.exact = nullptr;
    operands.input_sums = scratch.input_sums.data();
    product_->run(weights, operands);
  }

 private:
  Index first_pixel(Index part) const { return share_start(pixels_, parts_, part); }

  Range range_of(const float* input, Scratch& scratch) const {
    scratch.ranges.resize(parts_);
    machine_.pool->run(parts_, [&](Index part) {
      const Index pixels = first_pixel(part + 1) - first_pixel(part);
      scratch.ranges[part] =
          machine_.kernels.range(input + first_pixel(part) * problem_.channels, pixels * problem_.channels);
    });
    Range whole{0, 0, true};
    for (const Range& part : scratch.ranges) {
      whole = {std::min(whole.low, part.low), std::max(whole.high, part.high), whole.finite && part.finite};
    }
    return whole;
  }

  // Goes a line at a time, or a pixel at a time if the weights' zero points need each pixel's sum.
  void quantize(const float* input, float step, int zero, bool by_pixel, Scratch& scratch) const {
    const Index channels = problem_.channels;
    const Index bytes = padded_.images * padded_.y.size * padded_.x.size * channels;
    Byte* codes = scratch.codes.at_least(bytes);
    if (problem_.padded()) std::memset(codes, zero, bytes);
    scratch.input_sums.resize(by_pixel ? pixels_ : 0);
    machine_.pool->run(parts_, [&](Index part) {
      for (Index pixel = first_pixel(part), count = 0; pixel < first_pixel(part + 1); pixel += count) {
        const Index line = pixel / problem_.x.size, x = pixel % problem_.x.size;
        const Index y = line / problem_.y.size * padded_.y.size + line % problem_.y.size + problem_.y.padding;
        count = by_pixel ? 1 : std::min(problem_.x.size - x, first_pixel(part + 1) - pixel);
        Byte* target = codes + (y * padded_.x.size + x + problem_.x.padding) * channels;
        const auto sum =
            machine_.kernels.quantize(input + pixel * channels, count * channels, step, zero, target);
        if (by_pixel) scratch.input_sums[pixel] = sum;
      }
    });
  }

  Machine machine_;
  Problem problem_, padded_;
  std::unique_ptr<Driver> product_;
  Index pixels_;  // of the input
  Index parts_;
};

}  // namespace

std::unique_ptr<Driver> make_dynamic(const Machine& machine, const Problem& problem) {
  return std::make_unique<Dynamic>(machine, problem);
}

}  // namespace tierbench
