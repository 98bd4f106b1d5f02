// What the drivers of the passes share: the division among threads, the way to a source, and the epilogue.
#pragma once

#include <algorithm>

#include "buffer.h"
#include "pass.h"

namespace tierbench {

constexpr Index kBlockValues = 2048;            // their fp32 copies stay in L1
constexpr Index kSpareValues = kCacheLine / 4;  // the epilogue reads scratch rows in whole vectors

inline Index value_bytes(Storage storage) {
  if (storage == Storage::kFp16 || storage == Storage::kBf16) return 2;
  return storage == Storage::kInt8 ? 1 : 4;
}

// A part of the output, which is taken as a matrix of its last axis.
struct OutputBlock {
  Index row, rows, column, columns;
};

struct PassRunner {
  PassRunner(const Machine& machine, const Pass& pass, const PassOperands& operands);

  // Room for `values`, which is the calling thread's until its next call.
  static float* scratch(Index values);
  // How many rows of this width make a block.
  static Index block_rows(Index width) {
    return std::clamp<Index>(kBlockValues / round_up(width, kSpareValues), 1, kMostFinishRows);
  }
  // The values of scratch that such a block takes.
  static Index block_room(Index width) { return block_rows(width) * round_up(width, kSpareValues); }

  // `values` measures the work, in floats that are read and written once.
  Index threads_for(Index values) const { return machine.useful_threads(values / 4.0); }

  // Calls work(first, end) on equal shares of `items`.
  template <class Work>
  void share(Index items, Index values, const Work& work) const {
    const Index parts = std::min(items, threads_for(values));
    machine.pool->run(parts,
                      [&](Index i) { work(share_start(items, parts, i), share_start(items, parts, i + 1)); });
  }

  // Calls work(block, scratch) for blocks of at most `width` columns, with `room` values of scratch. A block
  // stays within the last two axes, so that each source's rows are evenly spaced.
  template <class Work>
  void each_block(Index width, Index values, Index room, const Work& work) const {
    const Index height = pass.shape.end()[-2], most = block_rows(width);
    const Index down = divide_up(height, most), across = divide_up(columns, width);
    share(rows / height * down * across, values, [&](Index first, Index end) {
      float* const memory = scratch(room);
      Index matrix = first / across / down, row = first / across % down * most,
            column = first % across * width;
      for (Index i = first; i < end; ++i) {
        work(OutputBlock{matrix * height + row, std::min(most, height - row), column,
                         std::min(width, columns - column)},
             memory);
        if ((column += width) < columns) continue;
        column = 0;
        if ((row += most) < height) continue;
        row = 0;
        ++matrix;
      }
    });
  }

  // Of a source's values for one row of the output.
  Index offset(int source, Index row) const;
  // A source's part of a block, as it is stored.
  RowSource stored(int source, const OutputBlock& block) const;
  // The same in 32 bits: where it lies, or else widened or repeated in `scratch`.
  RowSource floats(int source, const OutputBlock& block, float* scratch) const;
  // Widens rows of the first source's type.
  void widen(RowSource source, const RowTarget& target) const {
    kernels.combine[static_cast<int>(storage)](Operation::kIdentity, &source, target);
  }

  static RowTarget in_scratch(const OutputBlock& block, float* scratch) {
    return {scratch, round_up(block.columns, kSpareValues), block.rows, block.columns};
  }
  RowTarget in_output(const OutputBlock& block) const {
    return {reinterpret_cast<float*>(operands.output) + block.row * columns + block.column,
            columns,
            block.rows,
            block.columns,
            pass.low,
            pass.high};
  }

  // Sends a block of 32-bit values through the epilogue. precise(r, i) is one of them in double precision.
  template <class Precise>
  void finish(const float* values, Index stride, const OutputBlock& block, const Precise& precise) const {
    const Index column = block.column, at = block.row * columns + column;
    const auto exact = [&](int r, int i) {
      const double* scale = operands.exact + column + i;
      const auto* residual = reinterpret_cast<const float*>(operands.residual);
      return precise(r, i) * scale[0] + scale[columns] + (residual ? residual[at + r * columns + i] : 0);
    };
    machine.kernels.finish[static_cast<int>(pass.output)](
        {storage == Storage::kInt32, reinterpret_cast<const Byte*>(values), 4 * stride,
         static_cast<int>(block.rows), static_cast<int>(block.columns), advanced(operands.scale, column),
         advanced(operands.bias, column), advanced(operands.residual, at * residual_bytes(pass.output)),
         pass.low, pass.high, operands.output + at * output_bytes(pass.output), kInOrder.data(), columns,
         operands.exact ? exact_from(exact) : Exact{}, pass.activation, operands.coefficients,
         advanced(operands.slopes, column), operands.table});
  }

  void finish(const RowTarget& values, const OutputBlock& block) const {
    finish(values.data, values.stride, block, [&](int r, int i) -> double {
      const float* value = values.data + r * values.stride + i;
      if (storage == Storage::kInt32) return *reinterpret_cast<const std::int32_t*>(value);
      return *value;
    });
  }

  // Has compute(target) give a block's floats, straight to the output if the epilogue is at most a clip.
  template <class Compute>
  void produce(const OutputBlock& block, float* scratch, const Compute& compute) const {
    if (only_clips) return compute(in_output(block));
    const RowTarget target = in_scratch(block, scratch);
    compute(target);
    finish(target, block);
  }

  const Machine& machine;
  const RowKernels& kernels;
  const Pass& pass;
  const PassOperands& operands;
  const Storage storage;  // of the first source
  const Index bytes;      // of one of its values
  const Index columns, rows;
  const bool only_scales;  // the epilogue gives fp32, with at most a scale, a bias and a clip
  const bool only_clips;
};

// pass_rows.cpp
void run_map(const PassRunner&);
void run_norm(const PassRunner&);
void run_reduction(const PassRunner&);
void run_rotation(const PassRunner&);
// pass_windows.cpp
void run_pool(const PassRunner&);
void run_resize(const PassRunner&);
void run_overlap_add(const PassRunner&);
// pass_moves.cpp
void run_copy(const PassRunner&);
void run_concat(const PassRunner&);
void run_gather(const PassRunner&);
void run_select(const PassRunner&);

}  // namespace tierbench
