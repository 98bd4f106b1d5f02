// The passes that move values without arithmetic.
#include <stdexcept>
#include <string>

#include "pass_runner.h"

namespace tierbench {
namespace {

// The last two axes go in blocks, so that a transposition uses all of each cache line that it touches.
template <class Value>
void copy_strided(const PassRunner& run) {
  constexpr Index kBlockRows = 256;
  constexpr Index kBlockColumns = 8;  // more lines than a cache has ways could evict each other
  const std::vector<Index>& strides = run.pass.sources[0].strides;
  const Index height = run.pass.shape.end()[-2], down = strides.end()[-2], across = strides.back();
  const Index blocks = divide_up(height, kBlockRows), columns = run.columns;
  run.share(run.rows / height * blocks, 4 * run.rows * columns, [=, &run](Index first, Index end) {
    for (Index i = first; i < end; ++i) {
      const Index row = i / blocks * height + i % blocks * kBlockRows;
      const Index rows = std::min(kBlockRows, height - i % blocks * kBlockRows);
      const Value* source =
          reinterpret_cast<const Value*>(run.operands.inputs[0]) + run.pass.details[0] + run.offset(0, row);
      Value* target = reinterpret_cast<Value*>(run.operands.output) + row * columns;
      if (down == 1 && columns >= 2 && columns <= 4) {
        run.kernels.interleave({reinterpret_cast<const Byte*>(source), across * run.bytes}, columns, rows,
                               run.bytes, reinterpret_cast<Byte*>(target));
        continue;
      }
      for (Index start = 0; start < columns; start += kBlockColumns) {
        const Index stop = std::min(start + kBlockColumns, columns);
        for (Index r = 0; r < rows; ++r) {
          for (Index column = start; column < stop; ++column) {
            target[r * columns + column] = source[r * down + column * across];
          }
        }
      }
    }
  });
}

// Calls work(block) for blocks of an output that is only copied.
template <class Work>
void each_copied_block(const PassRunner& run, const Work& work) {
  run.each_block(std::min(run.columns, 8 * kBlockValues), run.rows * run.columns * run.bytes / 4, 0,
                 [&](const OutputBlock& block, float*) { work(block); });
}

// Neighbouring positions along an axis of a selection that are written in one way.
struct Span {
  enum Kind { kFilled, kContiguous, kScattered } kind;
  Index first, count;
};

std::vector<Span> spans_of(const std::int32_t* indices, Index count) {
  std::vector<Span> spans;
  for (Index i = 0; i < count; ++i) {
    const bool inside =
        i > 0 && i + 1 < count && indices[i - 1] + 1 == indices[i] && indices[i] + 1 == indices[i + 1];
    const Span::Kind kind = indices[i] < 0 ? Span::kFilled : (inside ? Span::kContiguous : Span::kScattered);
    if (i == 0 || spans.back().kind != kind) spans.push_back({kind, i, 0});
    ++spans.back().count;
  }
  return spans;
}

}  // namespace

void run_copy(const PassRunner& run) {
  if (run.pass.sources[0].strides.back() != 1) {
    if (run.bytes == 1) return copy_strided<Byte>(run);
    return run.bytes == 2 ? copy_strided<std::uint16_t>(run) : copy_strided<std::uint32_t>(run);
  }
  const std::vector<Index>& strides = run.pass.sources[0].strides;
  each_copied_block(run, [&](const OutputBlock& block) {
    const Index at = run.pass.details[0] + run.offset(0, block.row) + block.column;
    run.kernels.copy({run.operands.inputs[0] + at * run.bytes, strides.end()[-2] * run.bytes}, block.rows,
                     block.columns * run.bytes,
                     run.operands.output + (block.row * run.columns + block.column) * run.bytes,
                     run.columns * run.bytes);
  });
}

void run_concat(const PassRunner& run) {
  each_copied_block(run, [&](const OutputBlock& block) {
    Index start = 0;
    for (std::size_t i = 0; i < run.pass.sources.size(); ++i) {
      const Index width = run.pass.sources[i].strides[0];
      const Index first = std::max(start, block.column),
                  end = std::min(start + width, block.column + block.columns);
      if (first < end) {
        run.kernels.copy(
            {run.operands.inputs[i] + (block.row * width + first - start) * run.bytes, width * run.bytes},
            block.rows, (end - first) * run.bytes,
            run.operands.output + (block.row * run.columns + first) * run.bytes, run.columns * run.bytes);
      }
      start += width;
    }
  });
}

void run_gather(const PassRunner& run) {
  const Index size = run.pass.details[0], count = run.pass.shape[1], entry_bytes = run.columns * run.bytes;
  const auto* indices = reinterpret_cast<const std::int32_t*>(run.operands.inputs[1]);
  for (Index i = 0; i < count; ++i) {
    if (indices[i] >= -size && indices[i] < size) continue;
    throw std::invalid_argument("gather: index " + std::to_string(indices[i]) + " is outside an axis of " +
                                std::to_string(size) + " entries");
  }
  const bool converts = run.pass.output != Output::kSums;
  const Index room = converts ? run.block_room(run.columns) : 0;
  run.each_block(run.columns, run.rows * run.columns, 2 * room,
                 [&](const OutputBlock& block, float* scratch) {
                   Byte* taken = converts ? reinterpret_cast<Byte*>(scratch + room)
                                          : run.operands.output + block.row * entry_bytes;
                   run.kernels.take(run.operands.inputs[0] + block.row / count * size * entry_bytes, size,
                                    indices + block.row % count, block.rows, entry_bytes, taken);
                   if (!converts) return;
                   run.produce(block, scratch,
                               [&](const RowTarget& target) { run.widen({taken, entry_bytes}, target); });
                 });
}

// Writes a line at a time, which is the last two axes.
void run_select(const PassRunner& run) {
  const std::vector<Index>& shape = run.pass.shape;
  const std::vector<Index>& strides = run.pass.sources[0].strides;
  const Index axes = shape.size() - 2, count = shape[axes], entry_bytes = run.columns * run.bytes;
  std::vector<const std::int32_t*> indices{reinterpret_cast<const std::int32_t*>(run.operands.inputs[1])};
  for (Index axis = 0; axis < axes; ++axis) {
    indices.push_back(indices.back() + shape[axis]);
  }
  const std::vector<Span> spans = spans_of(indices.back(), count);
  // The third source repeats its value over a cache line.
  const auto fill = [&](Byte* target, Index bytes) {
    const RowSource value{run.operands.inputs[2], 0};
    const Index rest = bytes % kCacheLine;
    run.kernels.copy(value, bytes / kCacheLine, kCacheLine, target, kCacheLine);
    if (rest) run.kernels.copy(value, 1, rest, target + bytes - rest, 0);
  };
  run.share(run.rows / count, run.rows * entry_bytes / 4, [&](Index first, Index end) {
    for (Index line = first; line < end; ++line) {
      Byte* const target = run.operands.output + line * count * entry_bytes;
      Index at = 0;
      bool outside = false;
      for (Index axis = axes - 1, rest = line; axis >= 0; rest /= shape[axis--]) {
        const Index index = indices[axis][rest % shape[axis]];
        outside |= index < 0;
        at += index * strides[axis];
      }
      if (outside) {
        fill(target, count * entry_bytes);
        continue;
      }
      const Byte* const source = run.operands.inputs[0] + at * run.bytes;
      for (const Span& span : spans) {
        const std::int32_t* chosen = indices.back() + span.first;
        Byte* const out = target + span.first * entry_bytes;
        if (span.kind == Span::kFilled) {
          fill(out, span.count * entry_bytes);
        } else if (span.kind == Span::kContiguous) {
          run.kernels.copy({source + *chosen * entry_bytes, 0}, 1, span.count * entry_bytes, out, 0);
        } else {
          run.kernels.take(source, 0, chosen, span.count, entry_bytes, out);
        }
      }
    }
  });
}

}  // namespace tierbench
