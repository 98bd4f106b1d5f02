// Chooses the algorithm, by rules that look only at a problem's shape.
#include "driver.h"

#include <algorithm>

namespace tierbench {
namespace {

// Integers go through fp32 there, which holds 2^24 = 1024 x 128 x 128 exactly.
constexpr Index kMaxLanewiseDepth = 1024;

const LanewiseKernel* lanewise_kernel(const KernelSet& kernels, const Problem& problem) {
  if (problem.groups == 1 || problem.channels != problem.filters) return nullptr;
  if (problem.integer() && problem.taps() * problem.group_channels() > kMaxLanewiseDepth) return nullptr;
  for (const LanewiseKernel& kernel : kernels.lanewise[std::min(problem.precision, kInt8)]) {
    if (kernel.depth == problem.group_channels()) return &kernel;
  }
  return nullptr;
}

// The output patch size of the fastest Winograd form, or 0 for the direct method.
int winograd_size(const Problem& problem, int lanes) {
  constexpr Index kLeastChannels = 16;   // a whole vector on every instruction set
  constexpr Index kMostChannels = 8192;  // keeps a tile's rows of transformed input under 8 MB
  const auto fits = [](const Axis& a) { return a.kernel == 3 && a.stride == 1 && a.dilation == 1; };
  if (problem.precision != kFp32 || problem.groups != 1 || !fits(problem.y) || !fits(problem.x) ||
      std::min(problem.channels, problem.filters) < kLeastChannels || problem.channels > kMostChannels) {
    return 0;
  }
  // Costs are in multiply-accumulates per pair of channels. Loading a weight from beyond L2 takes as long as
  // about 6 of them, or 8 with wide vectors, overlapped with the arithmetic; transforming a value takes
  // about 10.
  const double load = lanes > 8 ? 8 : 6;
  constexpr double kTransform = 10;
  const double transforms = kTransform / problem.channels + kTransform / problem.filters;
  double best = 9 * std::max<double>(problem.pixels(), load);
  int choice = 0;
  for (int size : {2, 4}) {
    const double patches =
        problem.images * divide_up(problem.y.outputs, size) * divide_up(problem.x.outputs, size);
    const double cost = (size + 2) * (size + 2) * (std::max(patches, load) + patches * transforms);
    if (cost < best) {
      best = cost;
      choice = size;
    }
  }
  return choice;
}

}  // namespace

std::unique_ptr<Driver> make_driver(const Machine& machine, const Problem& problem) {
  if (problem.quantizes_input) return make_dynamic(machine, problem);
  if (const int size = winograd_size(problem, machine.kernels.product[kFp32].vector_columns))
    return make_winograd(machine, problem, size);
  if (const auto* kernel = lanewise_kernel(machine.kernels, problem)) {
    if (auto driver = make_depthwise(machine, problem, *kernel)) return driver;
    return make_lanewise(machine, problem, *kernel);
  }
  if (const MatrixKernel& kernel = machine.kernels.matrix[problem.precision]; kernel.name) {
    if (auto driver = make_matrix(machine, problem, kernel)) return driver;
  }
  return make_direct(machine, problem, machine.kernels.product[problem.precision]);
}

Index panel_splits(Index blocks, Index panels, int threads) {
  Index best = 1;
  double best_use = 0;
  for (Index splits = 1; splits <= std::min<Index>(panels, threads); ++splits) {
    const double turns = divide_up(blocks * splits, threads) * divide_up(panels, splits);
    const double use = static_cast<double>(blocks) * panels / (turns * threads);
    if (use > 1.05 * best_use) {
      best = splits;
      best_use = use;
    }
  }
  return best;
}

std::string layout_name(const char* kernel, const Problem& problem, Index detail) {
  std::string name = kernel;
  for (Index number :
       {Index{problem.precision}, problem.y.kernel, problem.x.kernel, problem.channels, problem.filters,
        problem.groups, problem.weights_per_image ? problem.images : 1, detail}) {
    name += " " + std::to_string(number);
  }
  return name;
}

}  // namespace tierbench
