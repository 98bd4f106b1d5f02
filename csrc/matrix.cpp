// GEMM and convolution on a matrix unit: the loops around its tiles.
//
//   for each block of output pixels         staged once as planes, and kept in L2
//     for each piece of the weights         a few whole panels, or a slice of a deep one
//       for each tile of rows, and each panel of the piece
//
// The unit multiplies about ten times as fast as the vector kernels, so the rest of the work would take
// longer than the arithmetic if it came before or after it. It is done between the steps instead: each tile
// sends the previous tile's sums through the epilogue, and prefetches its own output and the next piece of
// the weights.
#include <algorithm>

#include "driver.h"
#include "panels.h"
#include "planes.h"

namespace tierbench {
namespace {

constexpr Index kMostBlockPixels = 2048;
constexpr Index kL1Bytes = 36 << 10;  // the part of it that a piece of the weights may fill
constexpr Index kBurstSteps = 2;      // between two turns of other work; the unit takes 128 cycles for them
constexpr Index kSegmentRows = 16;    // that go through the epilogue in one turn
constexpr Index kUsualSegments = 4;   // in a tile; any more are finished after the last burst
constexpr Index kVectorBytes = kMatrixRows * kCacheLine;  // of one step of weights, as the unit reads them
constexpr Index kSumsStride = 2 * kCacheLine;
constexpr Index kSumsBytes = 2 * kMatrixRows * kSumsStride;  // of a full tile

// Rows of a tile that are consecutive output pixels.
struct Segment {
  Index pixel;
  int row, rows;
};

struct RowTile {
  Index position;  // of its first row
  int registers;
  Index first_segment, end_segment;
  Index pixel, pixels;  // the outputs that its segments cover
  bool dense;           // its rows are the output pixels that end with those, with no margin among them
};

// Cache lines that are prefetched a few at a time. They lie in evenly spaced rows.
struct Ahead {
  std::uintptr_t address = 0;
  Index stride = 0, row_bytes = 0, rows = 0;

  void prefetch(Index count) {
    constexpr int kIntoL2 = 2;
    count = std::min(count, rows);
    rows -= count;
    for (; count > 0; --count, address += stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kIntoL2);
      if (row_bytes > kCacheLine)
        __builtin_prefetch(reinterpret_cast<const void*>(address + kCacheLine), 0, kIntoL2);
    }
  }
};

struct Scratch {
  Buffer partial_sums, widened;
  std::vector<Segment> segments;
  std::vector<RowTile> tiles;
};

// A tile's sums that have yet to go through the epilogue.
struct Unfinished {
  const Byte* sums = nullptr;
  const Panel* panel = nullptr;
  const Segment *next = nullptr, *end = nullptr;
};

// What a thread carries from one tile of a block to the next.
struct Progress {
  const Operands& operands;
  const Scratch& scratch;
  Positions positions;
  Ahead next_input;
  Index input_lines = 0;  // that are prefetched after each burst
  Unfinished unfinished = {};
  Byte *sums = nullptr, *other_sums = nullptr;  // tiles take these in turn
};

// Some steps of some panels. The counts say how much of each other job follows a burst.
struct Piece {
  Index first_panel, end_panel;
  Index first_step, steps;
  const Byte* weights = nullptr;  // as the unit reads them
  Ahead next = {};
  Index next_lines = 0, output_rows = 0, segments = 0;
};

// Pointwise layers take no notice of images and lines, so their blocks can end anywhere.
Problem as_one_line(Problem problem) {
  if (!problem.pointwise() || problem.weights_per_image) return problem;
  problem.x = {problem.pixels(), 1, 1, 1, 0, problem.pixels()};
  problem.y = {1, 1, 1, 1, 0, 1};
  problem.images = 1;
  return problem;
}

class Matrix final : public Driver {
 public:
  Matrix(const Machine& machine, const Problem& problem, const MatrixKernel& kernel)
      : machine_(machine),
        problem_(as_one_line(problem)),
        kernel_(kernel),
        panels_(problem_, kernel),
        threads_(machine.useful_threads(panels_.multiplications())),
        planes_(problem_, kernel, panels_, Blocks(problem_, 1024, 1).largest()),
        blocks_(plan_blocks()),
        splits_(panel_splits(blocks_.count(), panels_.count(), threads_)) {
    plan_pieces();
  }

  std::string variant() const override { return kernel_.name; }
  std::string layout() const override { return panels_.layout(); }
  Index packed_bytes() const override { return panels_.matrices() * panels_.bytes(); }
  std::int64_t executed_macs() const override { return problem_.macs(); }

  // Costs are in units of the time that one row takes for one step of one vector of weights.
  bool beats_vectors() const {
    constexpr double kOverhead = 1.25;        // of the loads and the epilogue, over the multiplications alone
    constexpr double kLoad = 8, kWiden = 32;  // of a vector of weights
    const Block block = blocks_.largest();
    const double step_vectors = 1.0 * panels_.steps() * panels_.columns() / kernel_.vector_columns;
    const double cost = planes_.cost(block) * kOverhead + step_vectors * (kernel_.widen ? kWiden : kLoad);
    const double macs = 1.0 * block.pixels() * problem_.macs() / problem_.pixels();
    const double cost_on_vectors = macs / kernel_.depth / kernel_.vector_columns * kernel_.speedup;
    return planes_.staged_bytes(block) <= kMostScratchBytes && cost < cost_on_vectors;
  }

  void pack(const Byte* weights, PackedWeights& packed) const override {
    panels_.pack(weights, packed, *machine_.pool);
  }

  void run(const PackedWeights& weights, const Operands& operands) const override {
    run_blocks(machine_, threads_, blocks_.count(), splits_, panels_.count(),
               [&](Index block, Index first_panel, Index end_panel) {
                 run_block(weights, operands, block, first_panel, end_panel);
               });
  }

 private:
  Blocks plan_blocks() const {
    const Index least = 2 * kernel_.rows;
    const Index share = divide_up(problem_.pixels(), threads_);
    // Threads share out rows while each gets enough of them, or while there are too few panels to share.
    const bool by_panels = share < 2 * least && panels_.count() >= threads_;
    Index pixels = std::min<Index>(by_panels ? problem_.pixels() : std::max(share, least), kMostBlockPixels);
    const Index room = machine_.l2_bytes / 4;
    for (;;) {
      const Blocks blocks(problem_, pixels, by_panels ? 1 : threads_);
      const Index bytes = planes_.staged_bytes(blocks.largest());
      if (bytes <= room || pixels <= least) return blocks;
      pixels = std::max(least, blocks.largest().pixels() * 7 / 8);
    }
  }

  void plan_pieces() {
    const Index tiles = divide_up(planes_.positions(blocks_.largest()), kernel_.rows);
    const Index piece_bytes = std::min(machine_.l2_bytes / 4, tiles * (32 << 10));
    const Index panel_bytes = panels_.steps() * panels_[0].vectors * kVectorBytes;
    const Index slices = divide_up(panel_bytes, piece_bytes);
    slice_steps_ = divide_up(panels_.steps(), slices);
    piece_panels_ = std::max<Index>(piece_bytes / panel_bytes, 1);
    streams_inputs_ = std::min(piece_panels_, panels_.count()) * slice_steps_ * 2 * kVectorBytes <= kL1Bytes;
  }

  // The last tile ends with the last position, and so may repeat rows of the one before.
  void list_tiles(const Block& block, const Positions& positions, Scratch& scratch) const {
    scratch.tiles.clear();
    scratch.segments.clear();
    const bool dense = positions.count == block.pixels();
    Index pixel = block.first_pixel;
    Index line_start = 0, line = 0;
    for (Index first = 0; first < positions.count; first += kernel_.rows) {
      const Index end = std::min(first + kernel_.rows, positions.count);
      const int registers = divide_up(end - first, kMatrixRows);
      const Index start = end - registers * kMatrixRows;
      RowTile tile{std::max<Index>(start, 0), registers, Index(scratch.segments.size()), 0, pixel, 0,
                   dense && start >= 0};
      for (Index at = std::max(first, line_start); at < end;) {
        const Index line_end = dense ? positions.count : line_start + block.width;
        const int rows = std::min({end, line_end, at + kSegmentRows}) - at;
        scratch.segments.push_back({pixel, int(at - tile.position), rows});
        pixel += rows;
        at += rows;
        if (at < line_end || dense) continue;
        ++line;
        at = line_start =
            line / block.height * positions.per_image + line % block.height * positions.per_line;
      }
      tile.end_segment = scratch.segments.size();
      tile.pixels = pixel - tile.pixel;
      if (tile.pixels > 0) scratch.tiles.push_back(tile);
    }
  }

  Ahead input_of(Index index, const Byte* input) const {
    if (index >= blocks_.count()) return {};
    const Block b = blocks_[index];
    const auto pixel = [&](Index image, Index y, Index x) {
      y = std::clamp<Index>(y, 0, problem_.y.size - 1);
      x = std::clamp<Index>(x, 0, problem_.x.size);
      return problem_.input_bytes(((image * problem_.y.size + y) * problem_.x.size + x) * problem_.channels);
    };
    const Index first = pixel(b.image, problem_.y.source(b.y, 0), problem_.x.source(b.x, 0));
    const Index end =
        pixel(b.image + b.images - 1, problem_.y.source(b.y + b.height - 1, problem_.y.kernel - 1),
              problem_.x.source(b.x + b.width - 1, problem_.x.kernel - 1) + 1);
    return {reinterpret_cast<std::uintptr_t>(input) + first, kCacheLine, kCacheLine,
            (end - first) / kCacheLine};
  }

  void run_block(const PackedWeights& weights, const Operands& operands, Index index, Index first_panel,
                 Index end_panel) const {
    static thread_local Scratch thread_scratch;
    Scratch& scratch = thread_scratch;
    const Block block = blocks_[index];
    Progress progress{operands, scratch, planes_.stage(block, operands.input),
                      input_of(index + threads_, operands.input)};
    list_tiles(block, progress.positions, scratch);
    const Index tiles = scratch.tiles.size();
    const Index steps = panels_.steps();
    scratch.partial_sums.at_least(slice_steps_ < steps ? tiles * kSumsBytes : 0);
    scratch.widened.at_least(kernel_.widen ? piece_panels_ * slice_steps_ * 2 * kVectorBytes : 0);
    const Index bursts = tiles * (end_panel - first_panel) * divide_up(steps, kBurstSteps);
    progress.input_lines = divide_up(progress.next_input.rows, bursts);
    alignas(kCacheLine) Byte sums[2][kSumsBytes];
    progress.sums = sums[0];
    progress.other_sums = sums[1];
    const Index matrix = problem_.weights_per_image ? block.image : 0;
    const Byte* packed = weights.panels.data() + matrix * panels_.bytes();

    kernel_.configure();
    for (Index panel = first_panel; panel < end_panel; panel += piece_panels_) {
      for (Index step = 0; step < steps; step += slice_steps_) {
        Piece piece{panel, std::min(panel + piece_panels_, end_panel), step,
                    std::min(slice_steps_, steps - step)};
        prepare(piece, packed, scratch);
        run_piece(piece, progress);
      }
    }
    finish(progress, kernel_.rows);
    kernel_.release();
  }

  // Finds a piece's weights, widens them if they are narrow, and shares out the other jobs among its bursts.
  void prepare(Piece& piece, const Byte* packed, Scratch& scratch) const {
    const Panel &first = panels_[piece.first_panel], &last = panels_[piece.end_panel - 1];
    const Index start = first.start + piece.first_step * first.step_bytes;
    const Index end = last.start + (piece.first_step + piece.steps) * last.step_bytes;
    piece.weights = packed + start;
    if (kernel_.widen) {
      kernel_.widen(piece.weights, (end - start) / kernel_.weight_bytes, scratch.widened.data());
      piece.weights = scratch.widened.data();
    }
    const Index next_bytes = std::min(end - start, panels_.bytes() - end);
    piece.next = {reinterpret_cast<std::uintptr_t>(packed + end), kCacheLine, kCacheLine,
                  next_bytes / kCacheLine};
    const Index bursts = divide_up(piece.steps, kBurstSteps);  // of one tile
    const Index tiles = scratch.tiles.size() * (piece.end_panel - piece.first_panel);
    piece.next_lines = divide_up(piece.next.rows, tiles * bursts);
    piece.output_rows = divide_up(kernel_.rows, bursts);
    piece.segments = divide_up(kUsualSegments, bursts);
  }

  void run_piece(Piece& piece, Progress& progress) const {
    const bool last = piece.first_step + piece.steps == panels_.steps();
    const Index tiles = progress.scratch.tiles.size();
    for (Index t = 0; t < tiles; ++t) {
      const RowTile& rows = progress.scratch.tiles[t];
      const auto partial_sums = [&] { return progress.scratch.partial_sums.data() + t * kSumsBytes; };
      const Byte* weights = piece.weights;
      for (Index p = piece.first_panel; p < piece.end_panel; ++p) {
        const Panel& panel = panels_[p];
        tile_of(rows, panel).start(piece.first_step > 0 ? partial_sums() : nullptr, kSumsStride);
        multiply(rows, panel, weights, last ? rows.pixels : 0, piece, progress);
        weights += piece.steps * panel.vectors * kVectorBytes;
        if (last) {
          store(rows, panel, progress);
        } else {
          tile_of(rows, panel).store(partial_sums(), kSumsStride);
        }
      }
    }
  }

  const MatrixTile& tile_of(const RowTile& rows, const Panel& panel) const {
    return kernel_.tile[rows.registers - 1][panel.vectors - 1];
  }

  // Takes a tile through a piece's steps. Meanwhile it prefetches `output_rows` of its output, and finishes
  // the tile before it.
  void multiply(const RowTile& rows, const Panel& panel, const Byte* weights, Index output_rows, Piece& piece,
                Progress& progress) const {
    const Index first_output = rows.pixel * problem_.filters + panel.filter;
    const Operands& operands = progress.operands;
    Ahead output{reinterpret_cast<std::uintptr_t>(operands.output) + problem_.output_bytes(first_output),
                 problem_.output_bytes(problem_.filters), problem_.output_bytes(panel.columns), output_rows};
    Ahead residual{
        reinterpret_cast<std::uintptr_t>(operands.residual) + problem_.residual_bytes(first_output),
        problem_.residual_bytes(problem_.filters), problem_.residual_bytes(panel.columns),
        operands.residual ? output_rows : 0};
    const Positions& positions = progress.positions;
    const Byte* inputs =
        positions.base + rows.position * positions.stride + panel.group * positions.group_bytes;
    const Index* offsets = positions.step_offsets + piece.first_step;
    const auto burst = tile_of(rows, panel).multiply[streams_inputs_];
    for (Index step = 0; step < piece.steps; step += kBurstSteps) {
      burst(inputs, positions.stride, offsets + step, std::min(kBurstSteps, piece.steps - step),
            weights + step * panel.vectors * kVectorBytes);
      piece.next.prefetch(piece.next_lines);
      progress.next_input.prefetch(progress.input_lines);
      output.prefetch(piece.output_rows);
      residual.prefetch(piece.output_rows);
      finish(progress, piece.segments);
    }
    finish(progress, kernel_.rows);
  }

  // Whole sums go straight to the output where they can. Otherwise they wait for the next tile's bursts.
  void store(const RowTile& rows, const Panel& panel, Progress& progress) const {
    const MatrixTile& tile = tile_of(rows, panel);
    if (problem_.output == Output::kSums && rows.dense && !panel.ragged) {
      const Index pixel = rows.pixel + rows.pixels - rows.registers * kMatrixRows;
      tile.store(progress.operands.output + problem_.output_bytes(pixel * problem_.filters + panel.filter),
                 problem_.output_bytes(problem_.filters));
      return;
    }
    std::swap(progress.sums, progress.other_sums);
    tile.store(progress.sums, kSumsStride);
    const Segment* segments = progress.scratch.segments.data();
    progress.unfinished = {progress.sums, &panel, segments + rows.first_segment, segments + rows.end_segment};
  }

  // Sends up to this many segments of the unfinished tile through the epilogue.
  void finish(Progress& progress, Index segments) const {
    Unfinished& tile = progress.unfinished;
    for (; segments > 0 && tile.next != tile.end; --segments, ++tile.next) {
      machine_.finish(problem_, progress.operands, tile.sums + tile.next->row * kSumsStride, kSumsStride,
                      tile.next->pixel, tile.next->rows, tile.panel->filter, tile.panel->columns);
    }
  }

  Machine machine_;
  Problem problem_;
  const MatrixKernel& kernel_;
  Panels panels_;
  int threads_;
  Planes planes_;
  Blocks blocks_;
  Index splits_;
  Index piece_panels_ = 1;
  Index slice_steps_ = 0;
  bool streams_inputs_ = false;
};

}  // namespace

std::unique_ptr<Driver> make_matrix(const Machine& machine, const Problem& problem,
                                    const MatrixKernel& kernel) {
  auto driver = std::make_unique<Matrix>(machine, problem, kernel);
  return driver->beats_vectors() ? std::move(driver) : nullptr;
}

}  // namespace tierbench
