// GEMM and direct convolution: the loops around a micro-kernel.
//
//   for each block of output pixels         staged once, and kept in L2
//     for each piece of the weights         a few whole panels, or a slice of a deep one; also in L2
//       for each tile of rows, and each panel of the piece
//
// Pieces follow one another in memory, and each is prefetched bit by bit while the one before is in use. So
// cold weights cost no time of their own unless there are too few rows to hide them. Where the weights are
// all one piece, the next rows of the input and the output are prefetched instead.
#include <algorithm>

#include "driver.h"
#include "panels.h"
#include "prefetch.h"
#include "staging.h"

namespace tierbench {
namespace {

constexpr Index kLeastBlockPixels = 96;  // fewer, and reloading the weights for each block shows
constexpr Index kMostBlockPixels = 1536;
constexpr Index kPieceBytesPerTile = 16 << 10;  // few rows take small pieces, as nothing hides the first one
constexpr Index kLoneTileAheadBytes = 256;      // a few KB upsets the hardware's prefetcher on Zen 4

// A stretch of the sum, as a range of runs.
struct Slice {
  Index first_run, end_run;
  Index first_step, steps;
};

void point_rows(const Block block, const Window window, const Byte** rows) {
  for (Index image = 0; image < block.images; ++image) {
    for (Index y = 0; y < block.height; ++y) {
      for (Index x = 0; x < block.width; ++x) {
        *rows++ = window.at(image, y, x);
      }
    }
  }
}

struct Scratch {
  Buffer rows, row_offsets, sums;
};

class Direct final : public Driver {
 public:
  Direct(const Machine& machine, const Problem& problem, const MicroKernel& kernel)
      : machine_(machine),
        problem_(problem),
        kernel_(kernel),
        panels_(problem, kernel),
        threads_(machine.useful_threads(1.0 * problem.pixels() * panels_.steps() * panels_.columns() /
                                        kernel.vector_columns)),
        staging_(plan_blocks()),
        splits_(panel_splits(staging_.blocks(), panels_.count(), threads_)),
        unpad_(kernel.zero_reads_one && problem.padded() && problem.pad_value == 0) {
    plan_pieces();
  }

  std::string variant() const override { return kernel_.name; }
  std::string layout() const override { return panels_.layout(); }
  Index packed_bytes() const override { return panels_.matrices() * panels_.bytes(); }
  std::int64_t executed_macs() const override { return problem_.macs(); }

  void pack(const Byte* weights, PackedWeights& packed) const override {
    panels_.pack(weights, packed, *machine_.pool);
  }

  void run(const PackedWeights& weights, const Operands& operands) const override {
    const auto task = [&](Index i) {
      const Index split = i % splits_;
      run_block(weights, operands, staging_.block(i / splits_), share_start(panels_.count(), splits_, split),
                share_start(panels_.count(), splits_, split + 1));
    };
    machine_.pool->run(staging_.blocks() * splits_, task, threads_ > 1);
  }

 private:
  Staging plan_blocks() const {
    // A ragged last step reads a little too far: harmless in scratch, but not in the caller's array.
    const bool ragged = panels_.run_taps() * problem_.group_channels() % kernel_.depth != 0 ||
                        problem_.group_channels() % kernel_.unit_values != 0;
    const bool as_staged = problem_.packed_input ? kernel_.reads_packed : kernel_.stage_copies;
    const bool in_place = as_staged && !problem_.padded() && !ragged;
    const Index pixel_bytes = divide_up(problem_.channels, kernel_.unit_values) * kernel_.unit_bytes *
                              std::min(problem_.y.stride, problem_.y.kernel) *
                              std::min(problem_.x.stride, problem_.x.kernel);
    Index pixels = std::clamp(machine_.l2_bytes / 4 / pixel_bytes, kLeastBlockPixels, kMostBlockPixels);
    // Threads share out rows while each gets enough of them, or while there are too few panels to share.
    const Index share = divide_up(problem_.pixels(), threads_);
    if (share < kLeastBlockPixels && panels_.count() >= threads_)
      return {problem_, kernel_, in_place, pixels, 1};
    if (threads_ > 1) pixels = std::min({pixels, share, std::max(share / 8, kLeastBlockPixels)});
    return {problem_, kernel_, in_place, pixels, threads_};
  }

  void plan_pieces() {
    const Index tiles = divide_up(staging_.most_pixels(), kernel_.rows);
    const Index piece_bytes = std::min(machine_.l2_bytes / 4, tiles * kPieceBytesPerTile);
    const Index panel_bytes = panels_.steps() * panels_[0].step_bytes;
    const Index slices = std::max(tiles == 1 ? 1 : divide_up(panel_bytes, piece_bytes),
                                  divide_up(panels_.steps(), kMostChainSteps));
    const Index slice_steps = divide_up(panels_.steps(), slices);
    piece_panels_ = slices > 1 ? 1 : std::max<Index>(piece_bytes / panel_bytes, 1);

    const Index step_bytes = kernel_.depth / kernel_.unit_values * kernel_.unit_bytes;
    const Index longest_run = kernel_.longest_run ? kernel_.longest_run : slice_steps;
    Index step = 0;
    for (Index tap = 0; tap < problem_.taps(); tap += panels_.run_taps()) {
      Run run{staging_.tap_offset(tap / problem_.x.kernel, tap % problem_.x.kernel), panels_.run_steps()};
      whole_runs_.push_back(run);
      while (run.steps > 0) {
        if (step % slice_steps == 0) slices_.push_back({static_cast<Index>(runs_.size()), 0, step, 0});
        const Index steps = std::min({run.steps, longest_run, slice_steps - step % slice_steps});
        runs_.push_back({run.offset, steps});
        slices_.back().end_run = runs_.size();
        slices_.back().steps += steps;
        step += steps;
        run = {run.offset + steps * step_bytes, run.steps - steps};
      }
    }
  }

  void run_block(const PackedWeights& weights, const Operands& operands, const Block& block,
                 Index first_panel, Index end_panel) const {
    static thread_local Scratch thread_scratch;
    Scratch& scratch = thread_scratch;
    const Index pixels = block.pixels();
    const Byte** rows = scratch.rows.at_least<const Byte*>(pixels * sizeof(Byte*));
    point_rows(block, staging_.stage(block, operands.input), rows);
    auto* row_offsets = scratch.row_offsets.at_least<std::int32_t>(pixels * 4);
    // Sums that can't go straight to the output wait here: one tile, or with several slices a whole panel.
    const Index sums_stride = 4 * kernel_.vectors * kernel_.vector_columns;
    const bool sliced = slices_.size() > 1;
    Byte* sums = scratch.sums.at_least((sliced ? pixels : kernel_.rows) * sums_stride);

    const Index matrix = problem_.weights_per_image ? block.image : 0;
    const Byte* packed = weights.panels.data() + matrix * panels_.bytes();
    const std::int32_t* column_offsets = weights.column_offsets.data() + matrix * panels_.columns();
    const Index tiles = divide_up(pixels, kernel_.rows);
    const Index short_rows = pixels / tiles;  // the first tiles take one more, so that none is a sliver
    const Index long_tiles = pixels % tiles;

    if (pixels == 1) {
      first_panel =
          run_streams(packed, column_offsets, operands, block.first_pixel, rows, first_panel, end_panel);
    }
    const bool prefetches_rows = !sliced && piece_panels_ >= panels_.count() && splits_ == 1 &&
                                 !problem_.weights_per_image && panels_.steps() >= RowsAhead::kLeastSteps;
    RowsAhead rows_ahead = rows_of(operands);
    const Index value_bytes = output_bytes(problem_.output);
    Tile tile{};
    for (Index piece = first_panel; piece < end_panel; piece += piece_panels_) {
      const Index piece_end = std::min(piece + piece_panels_, end_panel);
      for (const Slice& slice : slices_) {
        const Panel& last = panels_[piece_end - 1];
        const Index steps = (piece_end - piece) * slice.steps;
        const Index step_bytes = panels_[piece].step_bytes;
        // After the last piece comes the first again, for the next block.
        const Index next =
            (last.start + (slice.first_step + slice.steps) * last.step_bytes) % panels_.bytes();
        Sweep next_piece(packed + next, std::min(steps * step_bytes, panels_.bytes() - next), tiles * steps,
                         step_bytes);
        tile.runs = runs_.data() + slice.first_run;
        tile.runs_end = runs_.data() + slice.end_run;
        tile.accumulate = slice.first_step > 0;

        for (Index t = 0, row = 0; t < tiles; ++t) {
          const int count = short_rows + (t < long_tiles);
          const Index pixel = block.first_pixel + row;
          tile.rows = rows + row;
          tile.row_offsets = row_offsets + row;
          for (Index p = piece; p < piece_end; ++p) {
            const Panel& panel = panels_[p];
            tile.shift = panel.group * staging_.group_bytes();
            if (kernel_.row_offset && !tile.accumulate &&
                (p == first_panel || panel.group != panels_[p - 1].group)) {
              for (Index r = row; r < row + count; ++r) {
                row_offsets[r] = kernel_.row_offset(rows[r] + tile.shift, whole_runs_.data(),
                                                    whole_runs_.data() + whole_runs_.size());
              }
            }
            const bool fused = fusable(problem_, kernel_) && !sliced && !panel.ragged;
            const bool straight = fused || (problem_.output == Output::kSums && !panel.ragged);
            tile.fused = fused ? fused_at(problem_, operands, pixel, panel.filter) : Fused{};
            tile.out = straight ? operands.output + value_bytes * (pixel * problem_.filters + panel.filter)
                                : sums + (sliced ? row : 0) * sums_stride;
            tile.out_stride = straight ? value_bytes * problem_.filters : sums_stride;
            tile.weights = packed + panel.start + slice.first_step * panel.step_bytes;
            tile.column_offsets = column_offsets + panel.column;
            if (tiles == 1) {
              const auto ahead = reinterpret_cast<std::uintptr_t>(tile.weights) + kLoneTileAheadBytes;
              tile.prefetch = {ahead, step_bytes, 0};
            } else if (prefetches_rows) {
              tile.prefetch = rows_ahead.next(pixel + count, slice.steps, panel.step_bytes);
            } else {
              tile.prefetch = next_piece.next(slice.steps);
            }
            kernel_.tile[count - 1][panel.vectors - 1](tile);

            if (&slice != &slices_.back()) continue;
            if (unpad_) take_out_padding(weights, panel, pixel, count, tile);
            if (!straight) {
              machine_.finish(problem_, operands, tile.out, sums_stride, pixel, count, panel.filter,
                              panel.columns);
            }
          }
          row += count;
        }
      }
    }
  }

  RowsAhead rows_of(const Operands& operands) const {
    RowsAhead rows(kernel_.rows, problem_.pixels());
    if (staging_.in_place() && problem_.taps() == 1 && problem_.y.stride == 1 && problem_.x.stride == 1) {
      rows.add(operands.input, problem_.input_bytes(problem_.channels));
    }
    rows.add(operands.output, problem_.output_bytes(problem_.filters));
    rows.add(operands.residual, problem_.residual_bytes(problem_.filters));
    return rows;
  }

  // Takes a lone row through as many of its panels as make equal streams. Returns the first that is left.
  Index run_streams(const Byte* packed, const std::int32_t* column_offsets, const Operands& operands,
                    Index pixel, const Byte* const* row, Index first_panel, Index end_panel) const {
    if (!kernel_.streams || problem_.groups > 1 || whole_runs_.size() > 1 || unpad_) return first_panel;
    const Index full_panels = problem_.filters / (kernel_.vectors * kernel_.vector_columns);
    const Index length = std::max<Index>(std::min(end_panel, full_panels) - first_panel, 0) / kStreams;
    if (length == 0) return first_panel;
    const Run* run = whole_runs_.data();
    const std::int32_t row_offset = kernel_.row_offset ? kernel_.row_offset(*row, run, run + 1) : 0;
    alignas(kCacheLine) Byte sums[kStreams][4 * kMaxPanelColumns];
    Tile tiles[kStreams] = {};
    for (Index p = first_panel; p < first_panel + length; ++p) {
      for (int s = 0; s < kStreams; ++s) {
        const Panel& panel = panels_[p + s * length];
        tiles[s].rows = row;
        tiles[s].runs = run;
        tiles[s].weights = packed + panel.start;
        tiles[s].out = sums[s];
        tiles[s].column_offsets = column_offsets + panel.column;
        tiles[s].row_offsets = &row_offset;
      }
      kernel_.streams(tiles);
      for (int s = 0; s < kStreams; ++s) {
        const Panel& panel = panels_[p + s * length];
        machine_.finish(problem_, operands, sums[s], 0, pixel, 1, panel.filter, panel.columns);
      }
    }
    return first_panel + kStreams * length;
  }

  // Padding was staged as +1, so each tap that fell outside the image added its weights' sum.
  void take_out_padding(const PackedWeights& weights, const Panel& panel, Index pixel, int rows,
                        const Tile& tile) const {
    const auto outside = [](const Axis& axis, Index output, Index tap) {
      const Index source = axis.source(output, tap);
      return source < 0 || source >= axis.size;
    };
    const auto on_border = [&](const Axis& axis, Index output) {
      return outside(axis, output, 0) || outside(axis, output, axis.kernel - 1);
    };
    Index x = pixel % problem_.x.outputs;
    Index y = pixel / problem_.x.outputs % problem_.y.outputs;
    for (int r = 0; r < rows; ++r) {
      if (on_border(problem_.y, y) || on_border(problem_.x, x)) {
        auto* sums = reinterpret_cast<std::int32_t*>(tile.out + r * tile.out_stride);
        const std::int32_t* added = weights.tap_sums.data() + panel.filter;
        for (Index ky = 0; ky < problem_.y.kernel; ++ky) {
          for (Index kx = 0; kx < problem_.x.kernel; ++kx) {
            if (!outside(problem_.y, y, ky) && !outside(problem_.x, x, kx)) continue;
            const std::int32_t* tap = added + (ky * problem_.x.kernel + kx) * problem_.filters;
            std::transform(sums, sums + panel.columns, tap, sums, std::minus<>());
          }
        }
      }
      if (++x < problem_.x.outputs) continue;
      x = 0;
      if (++y == problem_.y.outputs) y = 0;
    }
  }

  Machine machine_;
  Problem problem_;
  const MicroKernel& kernel_;
  Panels panels_;
  int threads_;
  Staging staging_;
  Index splits_;
  bool unpad_;
  Index piece_panels_ = 1;
  std::vector<Run> whole_runs_;
  std::vector<Run> runs_;  // the same, cut where a slice ends or narrow sums are full
  std::vector<Slice> slices_;
};

}  // namespace

std::unique_ptr<Driver> make_direct(const Machine& machine, const Problem& problem,
                                    const MicroKernel& kernel) {
  return std::make_unique<Direct>(machine, problem, kernel);
}

}  // namespace tierbench
