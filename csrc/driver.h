// A problem, planned for one machine: the algorithm, the blocking and the division among threads.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "buffer.h"
#include "problem.h"

namespace tierbench {

struct PackedWeights {
  std::string layout;
  Buffer panels;
  std::vector<std::int32_t> column_offsets;
  std::vector<std::int32_t> column_sums;  // where the input's zero point is found at run time
};

class Driver {
 public:
  virtual ~Driver() = default;

  virtual std::string variant() const = 0;
  virtual std::int64_t executed_macs() const = 0;
  virtual Index packed_bytes() const = 0;
  // Drivers with equal layouts can share packed weights, whatever their batch and image sizes.
  virtual std::string layout() const = 0;

  // Reuses the memory that `packed` already has.
  virtual void pack(const Byte* weights, PackedWeights& packed) const = 0;
  // May be called from several threads at once.
  virtual void run(const PackedWeights& weights, const Operands& operands) const = 0;
};

std::unique_ptr<Driver> make_driver(const Machine& machine, const Problem& problem);

// The algorithms that make_driver chooses from.
std::unique_ptr<Driver> make_direct(const Machine& machine, const Problem& problem,
                                    const MicroKernel& kernel);
std::unique_ptr<Driver> make_lanewise(const Machine& machine, const Problem& problem,
                                      const LanewiseKernel& kernel);
// Null unless the problem is depthwise, with one of the usual windows.
std::unique_ptr<Driver> make_depthwise(const Machine& machine, const Problem& problem,
                                       const LanewiseKernel& kernel);
std::unique_ptr<Driver> make_dynamic(const Machine& machine, const Problem& problem);
std::unique_ptr<Driver> make_winograd(const Machine& machine, const Problem& problem, int size);
// Null if the problem would leave so much of the unit idle that the vector kernel is faster.
std::unique_ptr<Driver> make_matrix(const Machine& machine, const Problem& problem,
                                    const MatrixKernel& kernel);

// How many ways to split `panels` so that `blocks` of rows, each split that way, keep all threads busy.
// Every split stages its block again, so this is the fewest that balances.
Index panel_splits(Index blocks, Index panels, int threads);

// Calls work(block, first_panel, end_panel) for each split of each block.
template <class Work>
void run_blocks(const Machine& machine, int threads, Index blocks, Index splits, Index panels,
                const Work& work) {
  const auto task = [&](Index i) {
    work(i / splits, share_start(panels, splits, i % splits), share_start(panels, splits, i % splits + 1));
  };
  machine.pool->run(blocks * splits, task, threads > 1);
}

// The numbers that fix a layout, as text.
std::string layout_name(const char* kernel, const Problem& problem, Index detail);

}  // namespace tierbench
