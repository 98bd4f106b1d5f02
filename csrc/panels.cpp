#include "panels.h"

#include <algorithm>

namespace tierbench {

Panels::Panels(const Problem& problem, const Layouts& kernel) : problem_(problem), kernel_(kernel) {
  const bool contiguous = problem.groups == 1 && problem.x.dilation == 1 && !kernel.lanewise;
  run_taps_ = contiguous ? problem.x.kernel : 1;
  tap_values_ = round_up(problem.group_channels(), kernel.unit_values);
  run_steps_ = divide_up(run_taps_ * tap_values_, kernel.depth);
  steps_ = problem.taps() / run_taps_ * run_steps_;

  const Index groups = kernel.lanewise ? 1 : problem.groups;
  const Index filters = problem.filters / groups;
  const Index width = kernel.vectors * kernel.vector_columns;
  for (Index group = 0; group < groups; ++group) {
    for (Index first = 0; first < filters; first += panels_.back().columns) {
      // A panel of one vector cannot keep the multipliers busy, so the one before leaves it a second.
      const Index left = filters - first;
      const bool leaves =
          kernel.vectors > 2 && !kernel.lanewise && width < left && left <= width + kernel.vector_columns;
      const int columns = leaves ? width - kernel.vector_columns : std::min(width, left);
      full_count_ += columns == width && full_count_ == count();
      const int vectors = divide_up(columns, kernel.vector_columns);
      const Index step_bytes = vectors * kernel.weight_bytes;
      panels_.push_back({group * filters + first, columns, vectors, group, columns_, bytes_, step_bytes,
                         columns % kernel.vector_columns != 0});
      columns_ += vectors * kernel.vector_columns;
      bytes_ += steps_ * step_bytes;
    }
  }
}

void Panels::pack(const Byte* weights, PackedWeights& packed, ThreadPool& pool, bool by_tap) const {
  packed.layout = layout();
  Byte* target = packed.panels.at_least(matrices() * bytes_);
  packed.column_offsets.assign((by_tap ? problem_.taps() : matrices()) * columns_, 0);
  const Index depth = problem_.taps() * problem_.group_channels();
  const Index matrix_bytes = depth * problem_.filters * problem_.value_bytes();
  // Each thread packs the share that it is likeliest to read, which puts it on that thread's memory node.
  const Index total = matrices() * count();
  const Index shares = std::min<Index>(pool.threads(), total);
  pool.run(shares, [&](Index share) {
    for (Index i = share_start(total, shares, share); i < share_start(total, shares, share + 1); ++i) {
      const Index matrix = i / count();
      const Panel& panel = panels_[i % count()];
      pack_panel(panel, weights + matrix * matrix_bytes, target + matrix * bytes_ + panel.start,
                 packed.column_offsets.data() + matrix * columns_ + panel.column, by_tap);
    }
  });
}

void Panels::pack_panel(const Panel& panel, const Byte* weights, Byte* target, std::int32_t* offsets,
                        bool by_tap) const {
  const Index stride = problem_.filters * problem_.value_bytes();
  const Index taps = taps_are_whole_steps() ? 1 : run_taps_;
  const Index depth = taps * problem_.group_channels();
  for (Index i = 0; i < problem_.taps() / taps; ++i) {
    kernel_.pack({weights + i * depth * stride + panel.filter * problem_.value_bytes(), stride, depth,
                  panel.columns, target + i * divide_up(depth, kernel_.depth) * panel.step_bytes,
                  offsets + (by_tap ? i * taps * columns_ : 0)});
  }
}

}  // namespace tierbench
