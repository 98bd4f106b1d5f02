// The passes in which a row of the output depends on one row of each source.
#include "pass_runner.h"

namespace tierbench {
namespace {

// What fp32 gave as `rounded`, worked out again where the operation is one that quantized networks use.
double exact_map(const PassRunner& run, float rounded, Index row, Index column) {
  const auto operand = [&](int index) -> double {
    const Source& source = run.pass.sources[index];
    const OutputBlock one{row, 1, column, 1};
    const Byte* value = run.stored(index, one).data;
    if (source.storage == Storage::kInt32) return *reinterpret_cast<const std::int32_t*>(value);
    if (source.storage == Storage::kInt8)
      return (static_cast<std::int8_t>(*value) - source.zero) * source.step;
    float widened;
    return *reinterpret_cast<const float*>(run.floats(index, one, &widened).data);
  };
  switch (run.pass.operation) {
    case Operation::kIdentity:
      return operand(0);
    case Operation::kAdd:
      return operand(0) + operand(1);
    case Operation::kSub:
      return operand(0) - operand(1);
    case Operation::kMul:
      return operand(0) * operand(1);
    default:
      return rounded;
  }
}

}  // namespace

void run_map(const PassRunner& run) {
  const Pass& pass = run.pass;
  const Index width = std::min(run.columns, kBlockValues), room = run.block_room(width);
  const int count = pass.sources.size();
  // Whether one loop can widen the sources and combine them.
  const bool fused =
      pass.operation <= Operation::kMul && run.bytes < 4 &&
      std::all_of(
          pass.sources.begin(), pass.sources.end(),
          [&](const Source& source) { return source.storage == run.storage && source.strides.back() == 1; });
  const auto combine = run.kernels.combine[fused ? static_cast<int>(run.storage) : 0];
  run.each_block(
      width, run.rows * run.columns, (count + 1) * room, [&](const OutputBlock& block, float* scratch) {
        RowSource sources[3];
        for (int i = 0; i < count; ++i) {
          sources[i] = fused ? run.stored(i, block) : run.floats(i, block, scratch + (i + 1) * room);
        }
        if (run.only_clips) return combine(pass.operation, sources, run.in_output(block));
        const float* values = reinterpret_cast<const float*>(sources[0].data);
        Index stride = sources[0].stride / 4;
        if (fused || pass.operation != Operation::kIdentity || block.columns % kSpareValues) {
          const RowTarget target = run.in_scratch(block, scratch);
          combine(pass.operation, sources, target);
          values = target.data;
          stride = target.stride;
        }
        run.finish(values, stride, block, [&](int r, int i) {
          return exact_map(run, values[r * stride + i], block.row + r, block.column + i);
        });
      });
}

void run_norm(const PassRunner& run) {
  const Operation operation = run.pass.operation;
  const Lrn lrn = run.pass.lrn;
  const Index room = run.block_room(run.columns);
  run.each_block(run.columns, 4 * run.rows * run.columns, 3 * room + lrn.size,
                 [&](const OutputBlock& block, float* scratch) {
                   const RowSource source = run.floats(0, block, scratch + room);
                   if (operation == Operation::kLrn) {
                     const RowTarget target = run.in_scratch(block, scratch);
                     run.kernels.lrn(source, lrn, scratch + 2 * room, target);
                     return run.finish(target, block);
                   }
                   if (operation == Operation::kSoftmax || operation == Operation::kLogSoftmax) {
                     return run.produce(block, scratch, [&](const RowTarget& target) {
                       run.kernels.softmax(operation == Operation::kLogSoftmax, source, target);
                     });
                   }
                   const bool centres = operation == Operation::kLayerNorm;
                   if (run.only_scales) {
                     return run.kernels.standardize(centres, source, lrn.offset, run.operands.scale,
                                                    run.operands.bias, run.in_output(block));
                   }
                   run.produce(block, scratch, [&](const RowTarget& target) {
                     run.kernels.standardize(centres, source, lrn.offset, nullptr, nullptr, target);
                   });
                 });
}

void run_reduction(const PassRunner& run) {
  const Index values = run.pass.sources[0].strides[0], room = run.block_room(values);
  run.each_block(values, run.rows * values, 2 * room, [&](const OutputBlock& block, float* scratch) {
    const RowSource source = run.floats(0, {block.row, block.rows, 0, values}, scratch + room);
    run.produce(block, scratch, [&](const RowTarget& target) {
      run.kernels.reduce(run.pass.operation, source, values, target);
    });
  });
}

void run_rotation(const PassRunner& run) {
  const Index rotated = run.pass.details[0], angles = run.pass.details[1], room = run.block_room(run.columns);
  run.each_block(
      run.columns, 2 * run.rows * run.columns, 4 * room, [&](const OutputBlock& block, float* scratch) {
        const OutputBlock of_angles{block.row, block.rows, 0, angles};
        const RowSource sources[] = {run.floats(0, block, scratch + room),
                                     run.floats(1, of_angles, scratch + 2 * room),
                                     run.floats(2, of_angles, scratch + 3 * room)};
        run.produce(block, scratch, [&](const RowTarget& target) {
          run.kernels.rotate(run.pass.operation == Operation::kRotatePairs, sources, rotated, angles, target);
        });
      });
}

}  // namespace tierbench
