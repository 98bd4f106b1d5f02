// Where packed weights lie: panels of a few vectors' columns, one after another, each whole along the sum.
//
// The layout does not depend on the batch or the image size. One row reads it front to back at the speed of
// memory, and many rows take it a piece at a time, so the same packing serves GEMV and GEMM.
#pragma once

#include "driver.h"

namespace tierbench {

struct Panel {
  Index filter;  // the first output channel
  int columns;
  int vectors;
  Index group;
  Index column;  // where its offsets start; each group's columns are rounded up to whole vectors
  Index start;   // in bytes
  Index step_bytes;
  bool ragged;  // its last vector is not full
};

class Panels {
 public:
  Panels(const Problem& problem, const Layouts& kernel);

  Index count() const { return static_cast<Index>(panels_.size()); }
  // The first panels, which have all the columns that the kernel can take.
  Index full_count() const { return full_count_; }
  const Panel& operator[](Index index) const { return panels_[index]; }
  Index steps() const { return steps_; }
  // Consecutive taps whose inputs are contiguous too, which the sum takes as one run.
  Index run_taps() const { return run_taps_; }
  // If not, a step may hold the end of one tap and the start of the next, and steps_of takes only whole runs.
  bool taps_are_whole_steps() const { return run_taps_ == 1 || tap_values_ % kernel_.depth == 0; }
  Index steps_of(Index taps) const { return taps * run_steps_ / run_taps_; }
  // Of vectors, in the whole problem.
  double multiplications() const {
    return 1.0 * problem_.pixels() * steps_ * columns_ / kernel_.vector_columns;
  }
  // Of one weight matrix; a batched GEMM has one after another.
  Index bytes() const { return bytes_; }
  Index columns() const { return columns_; }
  Index matrices() const { return problem_.weights_per_image ? problem_.images : 1; }
  std::string layout() const { return layout_name(kernel_.name, problem_, run_taps_); }

  // With `by_tap`, each tap has column offsets of its own. Taps that share steps add theirs to the first's.
  void pack(const Byte* weights, PackedWeights& packed, ThreadPool& pool, bool by_tap = false) const;

 private:
  void pack_panel(const Panel& panel, const Byte* weights, Byte* target, std::int32_t* offsets,
                  bool by_tap) const;

  Problem problem_;
  const Layouts& kernel_;
  Index tap_values_;  // as staged
  Index run_taps_;
  Index run_steps_;
  Index steps_;
  Index bytes_ = 0;
  Index columns_ = 0;
  Index full_count_ = 0;
  std::vector<Panel> panels_;
};

}  // namespace tierbench
