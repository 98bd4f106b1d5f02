// GEMM and direct convolution: the loops around a micro-kernel.
//
//   for each block of output pixels         staged once, and kept in L2
//     for each piece of the weights         a few whole panels, or a slice of a deep one; also in L2
//       for each batch of row tiles, and each panel of the piece
//
// A call of the kernel costs as much as ten steps, so shallow tiles go several to a call. The pixels of a
// batch are all of one zone of borders.h.
//
// Pieces follow one another in memory, and each is prefetched bit by bit while the one before is in use. So
// cold weights cost no time of their own unless there are too few rows to hide them. Where the weights are
// all one piece, the next rows of the input and the output are prefetched instead.
#include <algorithm>
#include <utility>

#include "borders.h"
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
constexpr Index kLeastBusyRows = 4;             // a tile with fewer takes as long, waiting for its weights
constexpr Index kDeepSteps = 128;  // a shallower tile loses more by prefetching its output than it gains
constexpr Index kBatchSteps = 1024;
constexpr Index kBatchSumsBytes = 12 << 10;  // they stay in L1, beside a shallow panel

// The runs of one zone that lie in one slice of the sum.
struct Slice {
  std::vector<Run> runs;
  Index steps = 0;
  bool first = false, last = false;  // of those that have any
};

// The part of the sum that a zone's pixels take.
struct Sum {
  std::vector<Run> runs;
  std::vector<Slice> slices;
  Index steps = 0;
};

// Row tiles of one height and one zone.
struct Batch {
  Index zone;
  Index first_row;  // in the block's own order
  int height, tiles;

  int rows() const { return height * tiles; }
};

// The pixels that a block and a zone share, counted from the block's corner.
struct Overlap {
  Index top, bottom, left, right;

  Overlap(const Block& block, const Zone& zone)
      : top(std::max<Index>(zone.down.first - block.y, 0)),
        bottom(std::max(top, std::min(zone.down.end - block.y, block.height))),
        left(std::max<Index>(zone.across.first - block.x, 0)),
        right(std::max(left, std::min(zone.across.end - block.x, block.width))) {}

  Index area() const { return (bottom - top) * (right - left); }
};

// A block's pixels, zone by zone.
struct Scratch {
  Buffer inputs, pixels, row_offsets, sums;
  std::vector<Batch> batches;
};

class Direct final : public Driver {
 public:
  Direct(const Machine& machine, const Problem& problem, const MicroKernel& kernel)
      : machine_(machine),
        problem_(problem),
        kernel_(kernel),
        panels_(problem, kernel),
        borders_(problem_, kernel, panels_),
        threads_(machine.useful_threads(panels_.multiplications())),
        staging_(plan_blocks()),
        splits_(panel_splits(staging_.blocks(), panels_.count(), threads_)),
        sums_stride_(4 * kernel.vectors * kernel.vector_columns) {
    plan_pieces();
  }

  std::string variant() const override { return kernel_.name; }
  std::string layout() const override { return panels_.layout() + borders_.layout(); }
  Index packed_bytes() const override { return panels_.matrices() * panels_.bytes(); }

  std::int64_t executed_macs() const override {
    std::int64_t skipped = 0;
    for (Index b = 0; b < staging_.blocks(); ++b) {
      const Block block = staging_.block(b);
      for (Index z = 1; z < zone_count(); ++z) {
        const Zone& zone = borders_.zones()[z];
        const Index pixels = block.images * Overlap(block, zone).area();
        const Index taps = zone.down.taps.count() * zone.across.taps.count();
        if (has_own_tiles(z, pixels)) skipped += pixels * (problem_.taps() - taps);
      }
    }
    return problem_.macs() - skipped * problem_.group_channels() * problem_.filters;
  }

  void pack(const Byte* weights, PackedWeights& packed) const override {
    panels_.pack(weights, packed, *machine_.pool, borders_.has_offsets());
    if (borders_.has_offsets()) borders_.offset_zones(weights, packed);
    packed.layout = layout();
  }

  void run(const PackedWeights& weights, const Operands& operands) const override {
    run_blocks(machine_, threads_, staging_.blocks(), splits_, panels_.count(),
               [&](Index block, Index first_panel, Index end_panel) {
                 run_block(weights, operands, staging_.block(block), first_panel, end_panel);
               });
  }

 private:
  Index zone_count() const { return borders_.zones().size(); }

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
    // Weights that can stay in L2 are one piece, so that the rows are prefetched in their place.
    const bool stay = panels_.bytes() <= std::min(machine_.l2_bytes / 2, 2 * tiles * kPieceBytesPerTile);
    const Index piece_bytes = std::min(machine_.l2_bytes / 4, tiles * kPieceBytesPerTile) * (stay ? 2 : 1);
    const Index panel_bytes = panels_.steps() * panels_[0].step_bytes;
    const Index slices = std::max(tiles == 1 ? 1 : divide_up(panel_bytes, piece_bytes),
                                  divide_up(panels_.steps(), kMostChainSteps));
    slice_steps_ = divide_up(panels_.steps(), slices);
    piece_panels_ = slices > 1 ? 1 : (stay ? panels_.count() : std::max<Index>(piece_bytes / panel_bytes, 1));
    const Index batch_rows = std::min<Index>(kBatchSumsBytes / sums_stride_, kMostFinishRows);
    batch_tiles_ = std::max<Index>(std::min(kBatchSteps / slice_steps_, batch_rows / kernel_.rows), 1);
    for (const Zone& zone : borders_.zones()) {
      sums_.push_back(sliced(runs_of(zone)));
    }
  }

  std::vector<Run> runs_of(const Zone& zone) const {
    const TapRange across = zone.across.taps;
    const Index taps = std::min(panels_.run_taps(), across.count());
    std::vector<Run> runs;
    for (Index y = zone.down.taps.first; y < zone.down.taps.end; ++y) {
      for (Index x = across.first; x < across.end; x += taps) {
        runs.push_back(
            {staging_.tap_offset(y, x), panels_.steps_of(taps), panels_.steps_of(y * problem_.x.kernel + x)});
      }
    }
    return runs;
  }

  // Cuts runs where a slice ends or narrow sums are full.
  Sum sliced(const std::vector<Run>& runs) const {
    const Index step_bytes = kernel_.depth / kernel_.unit_values * kernel_.unit_bytes;
    const Index longest_run = kernel_.longest_run ? kernel_.longest_run : slice_steps_;
    Sum sum{runs, std::vector<Slice>(divide_up(panels_.steps(), slice_steps_))};
    Slice* slice = nullptr;
    for (Run run : runs) {
      while (run.steps > 0) {
        const Index steps = std::min({run.steps, longest_run, slice_steps_ - run.first_step % slice_steps_});
        slice = &sum.slices[run.first_step / slice_steps_];
        slice->first |= sum.steps == 0;
        slice->runs.push_back({run.offset, steps, run.first_step});
        slice->steps += steps;
        sum.steps += steps;
        run = {run.offset + steps * step_bytes, run.steps - steps, run.first_step + steps};
      }
    }
    slice->last = true;
    return sum;
  }

  // Whether this many pixels are faster in short tiles of their zone than among those that take every tap.
  bool has_own_tiles(Index zone, Index pixels) const {
    if (borders_.mandatory()) return true;
    const Index busy_rows = std::max(pixels, divide_up(pixels, kernel_.rows) * kLeastBusyRows);
    return busy_rows * sums_[zone].steps < pixels * sums_[0].steps;
  }

  // Lists each pixel's input and its place in the output, and cuts the list into batches.
  void list_rows(const Block& block, const Window& window, Scratch& scratch) const {
    const Byte** inputs = scratch.inputs.at_least<const Byte*>(block.pixels() * sizeof(Byte*));
    Index* pixels = scratch.pixels.at_least<Index>(block.pixels() * sizeof(Index));
    scratch.batches.clear();
    Index listed = 0, batched = 0;
    for (const bool own_tiles : {true, false}) {
      for (Index z = 1; z < zone_count(); ++z) {
        const Overlap overlap(block, borders_.zones()[z]);
        if (!overlap.area() || has_own_tiles(z, block.images * overlap.area()) != own_tiles) continue;
        for (Index image = 0; image < block.images; ++image) {
          for (Index y = overlap.top; y < overlap.bottom; ++y) {
            const Byte* input = window.at(image, y, overlap.left);
            const Index step = window.x.output_bytes;
            const Index line = block.first_pixel + (image * block.height + y) * block.width;
            for (Index x = overlap.left; x < overlap.right; ++x, ++listed, input += step) {
              inputs[listed] = input;
              pixels[listed] = line + x;
            }
          }
        }
        if (own_tiles) add_batches(z, std::exchange(batched, listed), listed, scratch.batches);
      }
    }
    if (batched < listed) add_batches(0, batched, listed, scratch.batches);
  }

  // The first tiles take one row more than the others, so that none is a sliver.
  void add_batches(Index zone, Index row, Index end_row, std::vector<Batch>& batches) const {
    const Index tiles = divide_up(end_row - row, kernel_.rows);
    const int height = (end_row - row) / tiles;
    const Index taller = (end_row - row) % tiles;
    for (Index tile = 0; tile < tiles; tile += batches.back().tiles) {
      const int count = std::min(batch_tiles_, (tile < taller ? taller : tiles) - tile);
      batches.push_back({zone, row, height + (tile < taller), count});
      row += batches.back().rows();
    }
  }

  void run_block(const PackedWeights& weights, const Operands& operands, const Block& block,
                 Index first_panel, Index end_panel) const {
    static thread_local Scratch thread_scratch;
    Scratch& scratch = thread_scratch;
    list_rows(block, staging_.stage(block, operands.input), scratch);
    scratch.row_offsets.at_least(block.pixels() * sizeof(std::int32_t));
    // Sums that can't go straight to the output wait here: one batch, or with several slices a whole panel.
    const Index slices = sums_[0].slices.size();
    scratch.sums.at_least((slices > 1 ? block.pixels() : batch_tiles_ * kernel_.rows) * sums_stride_);

    const Index matrix = problem_.weights_per_image ? block.image : 0;
    const Byte* packed = weights.panels.data() + matrix * panels_.bytes();
    const std::int32_t* column_offsets = weights.column_offsets.data() + matrix * panels_.columns();
    if (block.pixels() == 1 && !problem_.padded()) {
      first_panel = run_streams(packed, column_offsets, operands, block.first_pixel,
                                scratch.inputs.data<const Byte*>(), first_panel, end_panel);
    }
    const bool lone_tile = scratch.batches.size() == 1 && scratch.batches[0].tiles == 1;
    const bool prefetches_rows = slices == 1 && piece_panels_ >= panels_.count() && splits_ == 1 &&
                                 !problem_.weights_per_image &&
                                 panels_.steps() * batch_tiles_ >= RowsAhead::kLeastSteps;
    RowsAhead rows_ahead = rows_of(operands);
    for (Index piece = first_panel; piece < end_panel; piece += piece_panels_) {
      const Index piece_end = std::min(piece + piece_panels_, end_panel);
      for (Index s = 0; s < slices; ++s) {
        Sweep next_piece = sweep_after(piece, piece_end, s, packed, scratch.batches);
        for (const Batch& batch : scratch.batches) {
          const Slice& slice = sums_[batch.zone].slices[s];
          if (slice.steps == 0) continue;
          const Index steps = batch.tiles * slice.steps;
          Tile tile = tile_of(batch, slice, scratch);
          for (Index p = piece; p < piece_end; ++p) {
            const Panel& panel = panels_[p];
            tile.shift = panel.group * staging_.group_bytes();
            if (kernel_.row_offset && slice.first &&
                (p == first_panel || panel.group != panels_[p - 1].group))
              offset_rows(batch, tile.shift, scratch);
            tile.weights = packed + panel.start;
            tile.column_offsets =
                column_offsets + panel.column + (borders_.has_offsets() ? batch.zone * panels_.columns() : 0);
            if (lone_tile) {
              const Index ahead = slice.runs[0].first_step * panel.step_bytes + kLoneTileAheadBytes;
              tile.prefetch = {reinterpret_cast<std::uintptr_t>(tile.weights) + ahead, panel.step_bytes, 0};
            } else if (prefetches_rows) {
              const Index end_pixel = block.first_pixel + batch.first_row + batch.rows();
              tile.prefetch = rows_ahead.next(end_pixel, steps, panel.step_bytes);
            } else {
              tile.prefetch = next_piece.next(steps);
            }
            multiply(tile, batch, slice, panel, operands, scratch);
          }
        }
      }
    }
  }

  // What a batch's calls have in common.
  static Tile tile_of(const Batch& batch, const Slice& slice, const Scratch& scratch) {
    Tile tile{};
    tile.count = batch.tiles;
    tile.rows = scratch.inputs.data<const Byte*>() + batch.first_row;
    tile.runs = slice.runs.data();
    tile.runs_end = tile.runs + slice.runs.size();
    tile.accumulate = !slice.first;
    tile.row_offsets = scratch.row_offsets.data<std::int32_t>() + batch.first_row;
    return tile;
  }

  // Sends the sums straight to the output where it can, and otherwise through scratch and the epilogue.
  void multiply(Tile& tile, const Batch& batch, const Slice& slice, const Panel& panel,
                const Operands& operands, const Scratch& scratch) const {
    const bool sliced = slice_steps_ < panels_.steps();
    const bool fused = fusable(problem_, kernel_) && !sliced && !panel.ragged;
    const bool straight = fused || (problem_.output == Output::kSums && !panel.ragged);
    const Index* pixels = scratch.pixels.data<Index>() + batch.first_row;
    const Index value_bytes = output_bytes(problem_.output);
    tile.fused = fused ? fused_at(problem_, operands, 0, panel.filter) : Fused{};
    tile.out = straight ? operands.output + value_bytes * panel.filter
                        : scratch.sums.data() + (sliced ? batch.first_row : 0) * sums_stride_;
    tile.out_rows = straight ? pixels : kInOrder.data();
    tile.prefetches_out = (straight || sliced) && slice.steps >= kDeepSteps;
    tile.out_stride = straight ? value_bytes * problem_.filters : sums_stride_;
    kernel_.tile[batch.height - 1][panel.vectors - 1](tile);
    if (slice.last && !straight) {
      machine_.finish(problem_, operands, tile.out, sums_stride_, 0, batch.rows(), panel.filter,
                      panel.columns, pixels);
    }
  }

  void offset_rows(const Batch& batch, Index shift, const Scratch& scratch) const {
    const std::vector<Run>& runs = sums_[batch.zone].runs;
    for (Index row = batch.first_row; row < batch.first_row + batch.rows(); ++row) {
      scratch.row_offsets.data<std::int32_t>()[row] = kernel_.row_offset(
          scratch.inputs.data<const Byte*>()[row] + shift, runs.data(), runs.data() + runs.size());
    }
  }

  // Prefetches what follows a slice of a piece. After the last comes the first again, for the next block.
  Sweep sweep_after(Index piece, Index piece_end, Index slice, const Byte* packed,
                    const std::vector<Batch>& batches) const {
    Index steps = 0;
    for (const Batch& batch : batches) {
      steps += batch.tiles * sums_[batch.zone].slices[slice].steps;
    }
    const Panel& last = panels_[piece_end - 1];
    const Index end_step = std::min((slice + 1) * slice_steps_, panels_.steps());
    const Index next = (last.start + end_step * last.step_bytes) % panels_.bytes();
    const Index step_bytes = panels_[piece].step_bytes;
    const Index bytes = std::min((piece_end - piece) * slice_steps_ * step_bytes, panels_.bytes() - next);
    return {packed + next, bytes, std::max<Index>((piece_end - piece) * steps, 1), step_bytes};
  }

  RowsAhead rows_of(const Operands& operands) const {
    RowsAhead rows(batch_tiles_ * kernel_.rows, problem_.pixels());
    if (problem_.pointwise()) {
      rows.add(operands.input, problem_.input_bytes(problem_.channels),
               staging_.in_place() ? 0 : staging_.most_pixels());
    }
    rows.add(operands.output, problem_.output_bytes(problem_.filters));
    rows.add(operands.residual, problem_.residual_bytes(problem_.filters));
    return rows;
  }

  // Takes a lone row through its full panels, several at a time. Returns the first panel that is left.
  Index run_streams(const Byte* packed, const std::int32_t* column_offsets, const Operands& operands,
                    Index pixel, const Byte* const* row, Index first_panel, Index end_panel) const {
    if (!kernel_.streams || problem_.groups > 1 || sums_[0].runs.size() > 1) return first_panel;
    const Index end = std::min(end_panel, panels_.full_count());
    if (end - first_panel < kStreams) return first_panel;
    const Run* run = sums_[0].runs.data();
    const std::int32_t row_offset = kernel_.row_offset ? kernel_.row_offset(*row, run, run + 1) : 0;
    // The panels' records are as cold as their weights, so the streams do without them.
    const Index columns = panels_[0].columns, bytes = panels_.steps() * panels_[0].step_bytes;
    alignas(kCacheLine) Byte sums[kStreams][4 * kMaxPanelColumns];
    Tile tiles[kStreams] = {};
    const auto multiply = [&](Index first, Index apart, Index finished) {
      for (int s = 0; s < kStreams; ++s) {
        tiles[s].rows = row;
        tiles[s].runs = run;
        tiles[s].weights = packed + (first + s * apart) * bytes;
        tiles[s].out = sums[s];
        tiles[s].out_rows = kInOrder.data();
        tiles[s].column_offsets = column_offsets + (first + s * apart) * columns;
        tiles[s].row_offsets = &row_offset;
      }
      kernel_.streams(tiles);
      for (Index s = finished; s < kStreams; ++s) {
        machine_.finish(problem_, operands, sums[s], 0, pixel, 1, (first + s * apart) * columns, columns);
      }
    };
    const Index length = (end - first_panel) / kStreams, left = (end - first_panel) % kStreams;
    for (Index panel = first_panel; panel < first_panel + length; ++panel) {
      multiply(panel, length, 0);
    }
    if (left < 2) return end - left;
    multiply(end - kStreams, 1, kStreams - left);  // those that it repeats are still in the cache
    return end;
  }

  Machine machine_;
  Problem problem_;
  const MicroKernel& kernel_;
  Panels panels_;
  Borders borders_;
  int threads_;
  Staging staging_;
  Index splits_;
  Index sums_stride_;
  Index piece_panels_ = 1;
  Index slice_steps_ = 0;
  Index batch_tiles_ = 1;
  std::vector<Sum> sums_;  // by zone
};

}  // namespace

std::unique_ptr<Driver> make_direct(const Machine& machine, const Problem& problem,
                                    const MicroKernel& kernel) {
  return std::make_unique<Direct>(machine, problem, kernel);
}

}  // namespace tierbench
