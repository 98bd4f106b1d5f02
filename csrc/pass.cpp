#include "pass.h"

#include <functional>
#include <numeric>

#include "pass_runner.h"

namespace tierbench {

PassRunner::PassRunner(const Machine& machine, const Pass& pass, const PassOperands& operands)
    : machine(machine),
      kernels(machine.kernels.rows),
      pass(pass),
      operands(operands),
      storage(pass.sources[0].storage),
      bytes(value_bytes(storage)),
      columns(pass.shape.back()),
      rows(std::accumulate(pass.shape.begin(), pass.shape.end() - 1, Index{1}, std::multiplies<>())),
      only_scales(pass.output <= Output::kFloat && storage != Storage::kInt32 && !operands.residual &&
                  pass.activation == Activation::kNone),
      only_clips(only_scales && !operands.scale && !operands.bias) {}

float* PassRunner::scratch(Index values) {
  thread_local Buffer buffer;
  return buffer.at_least<float>(4 * (values + kSpareValues));
}

Index PassRunner::offset(int source, Index row) const {
  const std::vector<Index>& strides = pass.sources[source].strides;
  Index at = 0;
  for (Index axis = pass.shape.size() - 2; axis > 0; row /= pass.shape[axis--]) {
    at += row % pass.shape[axis] * strides[axis];
  }
  return at + row * strides[0];
}

RowSource PassRunner::stored(int index, const OutputBlock& block) const {
  const Source& source = pass.sources[index];
  const Index size = value_bytes(source.storage);
  const Index at = offset(index, block.row) + block.column * source.strides.back();
  return {operands.inputs[index] + at * size, source.strides.end()[-2] * size, source.zero,
          static_cast<float>(source.step)};
}

RowSource PassRunner::floats(int index, const OutputBlock& block, float* scratch) const {
  const Storage type = pass.sources[index].storage;
  const RowSource source = stored(index, block);
  const bool repeats = pass.sources[index].strides.back() == 0 && block.columns > 1;
  if (value_bytes(type) == 4 && !repeats) return source;
  RowTarget target = in_scratch(block, scratch);
  if (source.stride == 0) target.rows = 1;
  if (repeats) target.columns = 1;
  kernels.combine[value_bytes(type) == 4 ? 0 : static_cast<int>(type)](Operation::kIdentity, &source, target);
  for (Index r = 0; repeats && r < target.rows; ++r) {
    float* row = scratch + r * target.stride;
    std::fill_n(row, block.columns, float{*row});
  }
  return {reinterpret_cast<const Byte*>(scratch), source.stride == 0 ? 0 : 4 * target.stride};
}

void run_pass(const Machine& machine, const Pass& pass, const PassOperands& operands) {
  const PassRunner runner(machine, pass, operands);
  if (runner.rows == 0 || runner.columns == 0) return;
  switch (pass.operation) {
    case Operation::kSoftmax:
    case Operation::kLrn:
    case Operation::kLogSoftmax:
    case Operation::kLayerNorm:
    case Operation::kRmsNorm:
      return run_norm(runner);
    case Operation::kRowMean:
    case Operation::kRowSum:
    case Operation::kRowMax:
      return run_reduction(runner);
    case Operation::kRotateHalves:
    case Operation::kRotatePairs:
      return run_rotation(runner);
    case Operation::kMaxPool:
    case Operation::kAveragePool:
      return run_pool(runner);
    case Operation::kResize:
      return run_resize(runner);
    case Operation::kOverlapAdd:
      return run_overlap_add(runner);
    case Operation::kCopy:
      return run_copy(runner);
    case Operation::kConcat:
      return run_concat(runner);
    case Operation::kGather:
      return run_gather(runner);
    case Operation::kSelect:
      return run_select(runner);
    default:
      return run_map(runner);
  }
}

}  // namespace tierbench
