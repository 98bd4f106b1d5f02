// GEMM and convolution on a matrix unit: the loops around its tiles.
//
//   for each block of output pixels         staged once as planes, and kept in L2
//     for each piece of the weights         a few whole panels, or a slice of a deep one
//       for each tile of rows, and each panel of the piece
//
// The unit multiplies about ten times as fast as the vector kernels, so the rest of the work would take longer
// than the arithmetic if it came before or after it. It is done between the steps instead: each tile sends the
// previous tile's sums through the epilogue, and prefetches its own output and the next piece of the weights.
#include <algorithm>

#include "driver.h"
#include "panels.h"
#include "planes.h"

namespace tierbench {
namespace {

constexpr Index kMostScratchBytes = Index{4} << 20;
constexpr Index kMostBlockPixels = 2048;
constexpr Index kL1Bytes = 36 << 10;  // the part of it that a piece of the weights may fill
constexpr Index kBurstSteps = 2;      // between two turns of other work; the unit takes 128 cycles for them
constexpr Index kSegmentRows = 16;    // that go through the epilogue in one turn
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
      if (row_bytes > kCacheLine) __builtin_prefetch(reinterpret_cast<const void*>(address + kCacheLine), 0, kIntoL2);
    }
  }
};

struct Scratch {
  Buffer partial_sums, widened;
  std::vector<Segment> segments;
  std::vector<RowTile> tiles;
};

// Pointwise layers take no notice of images and lines, so their blocks can end anywhere.
Problem as_one_line(Problem problem) {
  const bool pointwise = problem.taps() == 1 && problem.y.stride == 1 && problem.x.stride == 1;
  if (!pointwise || problem.padded() || problem.weights_per_image) return problem;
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
        threads_(machine.useful_threads(1.0 * problem.pixels() * panels_.steps() * panels_.columns() /
                                        kernel.vector_columns)),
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
    const auto task = [&](Index i) {
      const Index split = i % splits_;
      run_block(weights, operands, i / splits_, share_start(panels_.count(), splits_, split),
                share_start(panels_.count(), splits_, split + 1));
    };
    machine_.pool->run(blocks_.count() * splits_, task, threads_ > 1);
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
      RowTile tile{std::max<Index>(start, 0), registers, Index(scratch.segments.size()), 0, pixel, 0, dense && start >= 0};
      for (Index at = std::max(first, line_start); at < end;) {
        const Index line_end = dense ? positions.count : line_start + block.width;
        const int rows = std::min({end, line_end, at + kSegmentRows}) - at;
        scratch.segments.push_back({pixel, int(at - tile.position), rows});
        pixel += rows;
        at += rows;
        if (at < line_end || dense) continue;
        ++line;
        at = line_start = line / block.height * positions.per_image + line % block.height * positions.per_line;
      }
      tile.end_segment = scratch.segments.size();
      tile.pixels = pixel - tile.pixel;
      if (tile.pixels > 0) scratch.tiles.push_back(tile);
    }
  }

  // A tile's sums that have yet to go through the epilogue.
  struct Unfinished {
    const Byte* sums = nullptr;
    const Panel* panel = nullptr;
    const Segment *next = nullptr, *end = nullptr;
  };

  void finish(const Operands& operands, Unfinished& tile, Index segments) const {
    for (; segments > 0 && tile.next != tile.end; --segments, ++tile.next) {
      machine_.finish(problem_, operands, tile.sums + tile.next->row * kSumsStride, kSumsStride,
                      tile.next->pixel, tile.next->rows, tile.panel->filter, tile.panel->columns);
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
    const Index end = pixel(b.image + b.images - 1, problem_.y.source(b.y + b.height - 1, problem_.y.kernel - 1),
                            problem_.x.source(b.x + b.width - 1, problem_.x.kernel - 1) + 1);
    return {reinterpret_cast<std::uintptr_t>(input) + first, kCacheLine, kCacheLine, (end - first) / kCacheLine};
  }

  void run_block(const PackedWeights& weights, const Operands& operands, Index index, Index first_panel,
                 Index end_panel) const {
    static thread_local Scratch thread_scratch;
    Scratch& scratch = thread_scratch;
    const Block block = blocks_[index];
    const Positions positions = planes_.stage(block, operands.input);
    list_tiles(block, positions, scratch);
    const Index tiles = scratch.tiles.size();
    const bool sliced = slice_steps_ < panels_.steps();
    Byte* const partial_sums = scratch.partial_sums.at_least(sliced ? tiles * kSumsBytes : 0);
    Byte* const widened = scratch.widened.at_least(kernel_.widen ? piece_panels_ * slice_steps_ * 2 * kVectorBytes : 0);
    alignas(kCacheLine) Byte sums[2][kSumsBytes];
    int turn = 0;
    Unfinished unfinished;
    const Byte* packed = weights.panels.data() + (problem_.weights_per_image ? block.image : 0) * panels_.bytes();
    const Index output_stride = problem_.output_bytes(problem_.filters);
    Ahead next_input = input_of(index + threads_, operands.input);
    const Index input_lines = divide_up(next_input.rows, tiles * (end_panel - first_panel) * divide_up(panels_.steps(), kBurstSteps));

    kernel_.configure();
    for (Index piece = first_panel; piece < end_panel; piece += piece_panels_) {
      const Index piece_end = std::min(piece + piece_panels_, end_panel);
      for (Index first_step = 0; first_step < panels_.steps(); first_step += slice_steps_) {
        const Index steps = std::min(slice_steps_, panels_.steps() - first_step);
        const bool last = first_step + steps == panels_.steps();
        const Panel& last_panel = panels_[piece_end - 1];
        const Byte* stored = packed + panels_[piece].start + first_step * panels_[piece].step_bytes;
        const Byte* stored_end = packed + last_panel.start + (first_step + steps) * last_panel.step_bytes;
        if (kernel_.widen) kernel_.widen(stored, (stored_end - stored) / kernel_.weight_bytes, widened);

        const Index bursts = divide_up(steps, kBurstSteps);
        const Index next_bytes = std::min(stored_end - stored, packed + panels_.bytes() - stored_end);
        Ahead next_piece{reinterpret_cast<std::uintptr_t>(stored_end), kCacheLine, kCacheLine, next_bytes / kCacheLine};
        const Index piece_lines = divide_up(next_piece.rows, tiles * (piece_end - piece) * bursts);
        const Index output_rows = divide_up(kernel_.rows, bursts);
        const Index segments = divide_up(4, bursts);

        for (Index t = 0; t < tiles; ++t) {
          const RowTile& rows = scratch.tiles[t];
          const Byte* step_weights = kernel_.widen ? widened : stored;
          for (Index p = piece; p < piece_end; ++p) {
            const Panel& panel = panels_[p];
            const MatrixTile& tile = kernel_.tile[rows.registers - 1][panel.vectors - 1];
            const Byte* inputs = positions.base + rows.position * positions.stride + panel.group * positions.group_bytes;
const Index first_output = rows.pixel * problem_.filters + panel.filter;
Byte* out = operands.output + problem_.output_bytes(first_output);
            Ahead output{reinterpret_cast<std::uintptr_t>(out), output_stride, problem_.output_bytes(panel.columns),
                         last ? rows.pixels : 0};
            Ahead residual;
            if (operands.residual && last) {
              residual = {reinterpret_cast<std::uintptr_t>(operands.residual + problem_.residual_bytes(first_output)),
 problem_.residual_bytes(problem_.filters), problem_.residual_bytes(panel.columns), rows.pixels};
            }
            tile.start(first_step > 0 ? partial_sums + t * kSumsBytes : nullptr, kSumsStride);
            for (Index step = 0; step < steps; step += kBurstSteps) {
              const Index count = std::min(kBurstSteps, steps - step);
              tile.multiply[streams_inputs_](inputs, positions.stride, positions.step_offsets + first_step + step,
                                             count, step_weights);
              step_weights += count * panel.vectors * kVectorBytes;
              next_piece.prefetch(piece_lines);
              next_input.prefetch(input_lines);
              output.prefetch(output_rows);
              residual.prefetch(output_rows);
              finish(operands, unfinished, segments);
            }
            finish(operands, unfinished, kernel_.rows);
            if (!last) {
              tile.store(partial_sums + t * kSumsBytes, kSumsStride);
            } else if (problem_.output == Output::kSums && rows.dense && !panel.ragged) {
              tile.store(out - (rows.registers * kMatrixRows - rows.pixels) * output_stride, output_stride);
            } else {
              turn ^= 1;
              tile.store(sums[turn], kSumsStride);
              unfinished = {sums[turn], &panel, scratch.segments.data() + rows.first_segment,
                            scratch.segments.data() + rows.end_segment};
            }
          }
        }
      }
    }
    finish(operands, unfinished, kernel_.rows);
    kernel_.release();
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

std::unique_ptr<Driver> make_matrix(const Machine& machine, const Problem& problem, const MatrixKernel& kernel) {
  auto driver = std::make_unique<Matrix>(machine, problem, kernel);
  return driver->beats_vectors() ? std::move(driver) : nullptr;
}

}  // namespace tierbench
