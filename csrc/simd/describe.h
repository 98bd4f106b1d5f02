// Turns an Op into the MicroKernel record that the drivers use, with its packer.
#pragma once

#include "simd/streams.h"
#include "simd/tile.h"

namespace tierbench {
namespace {

// A panel is [step][vector][Op::kWeightBytes]. Slots past the matrix's edge hold zero weights.
template <class Op>
void pack(const Pack& job) {
  using Weight = typename Op::Weight;
  Byte* target = job.target;
  for (Index k = 0; k < job.depth; k += Op::kDepth) {
    for (int n = 0; n < job.columns; n += Op::kColumns, target += Op::kWeightBytes) {
      Weight block[Op::kDepth][Op::kColumns];
      const Index depth = least(Op::kDepth, job.depth - k);
      const Index columns = least(Op::kColumns, job.columns - n);
      const Byte* source = job.source + k * job.source_stride + n * sizeof(Weight);
      if (depth == Op::kDepth && columns == Op::kColumns) {
        for (int i = 0; i < Op::kDepth; ++i) {
          __builtin_memcpy(block[i], source + i * job.source_stride, sizeof block[i]);
        }
      } else {
        __builtin_memset(block, 0, sizeof block);
        for (int i = 0; i < depth; ++i) {
          __builtin_memcpy(block[i], source + i * job.source_stride, columns * sizeof(Weight));
        }
      }
      Op::encode(block, target);
      if constexpr (Op::kColumnOffsets) {
        for (int column = 0; column < Op::kColumns; ++column) {
          std::uint32_t offset = job.column_offsets[n + column];
          for (int i = 0; i < Op::kDepth; ++i) {
            offset += Op::column_offset(block[i][column]);
          }
          job.column_offsets[n + column] = offset;
        }
      }
    }
  }
}

// Stages whole chunks of Op::kChunkValues with Op::stage_chunk. A group's last chunk runs on into the next
// group, which then overwrites what it left there.
template <class Op, class Value>
void stage_chunks(const Byte* source, Index groups, Index values, Byte* target) {
  constexpr int kSourceBytes = Op::kChunkValues * sizeof(Value);
  constexpr int kTargetBytes = Op::kChunkValues / Op::kUnitValues * Op::kUnitBytes;
  static_assert(kSourceBytes <= kCacheLine && kTargetBytes <= kCacheLine);
  const auto stage_leading = [&](Index chunks) __attribute__((always_inline)) {
    for (; chunks > 0; --chunks, source += kSourceBytes, target += kTargetBytes) {
      Op::stage_chunk(source, target);
    }
  };
  if (values % Op::kUnitValues == 0) {
    return stage_leading((groups * values + Op::kChunkValues - 1) / Op::kChunkValues);
  }
  if constexpr (Op::kUnitValues > 1) {
    constexpr int kVectors = kSourceBytes / kVectorBytes;
    const Index rest = values % Op::kChunkValues;
    const Index rest_bytes = rest * sizeof(Value);
    Byte ones[kSourceBytes];
    for (int i = 0; i < kSourceBytes; ++i) {
      ones[i] = Byte(i) < Byte(rest_bytes) ? 0xff : 0;
    }
    for (; groups > 0; --groups) {
      stage_leading(values / Op::kChunkValues);
      U8 last[kVectors];
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        last[v] = load<U8>(source + v * kVectorBytes) & load<U8>(ones + v * kVectorBytes);
      }
      Op::stage_chunk(reinterpret_cast<const Byte*>(last), target);
      source += rest_bytes;
      target += (rest + Op::kUnitValues - 1) / Op::kUnitValues * Op::kUnitBytes;
    }
  }
}

// Fills in Tiles::run<rows, vectors> for every size up to the full tile.
template <class Tiles, int kFullVectors, int kRows = kTileRows, int kVectors = kFullVectors, class Table>
void add_tiles(Table& table) {
  table[kRows - 1][kVectors - 1] = Tiles::template run<kRows, kVectors>;
  if constexpr (kVectors > 1) {
    add_tiles<Tiles, kFullVectors, kRows, kVectors - 1>(table);
  } else if constexpr (kRows > 1) {
    add_tiles<Tiles, kFullVectors, kRows - 1, kFullVectors>(table);
  }
}

template <class Op>
void describe_layouts(Layouts& layouts) {
  static_assert(kTileRows <= kMaxTileRows);
  static_assert(Op::kVectors <= kMaxTileVectors && Op::kVectors * Op::kColumns <= kMaxPanelColumns);
  layouts.name = Op::kName;
  layouts.depth = Op::kDepth;
  layouts.rows = kTileRows;
  layouts.vector_columns = Op::kColumns;
  layouts.vectors = Op::kVectors;
  layouts.weight_bytes = Op::kWeightBytes;
  layouts.fused_output = Op::Target::kOutput;
  layouts.unit_values = Op::kUnitValues;
  layouts.unit_bytes = Op::kUnitBytes;
  layouts.stage_copies = Op::kStageCopies;
  layouts.zero_reads_one = Op::kZeroReadsOne;
  layouts.stage = Op::stage;
  layouts.stage_packed = Op::stage_packed;
  layouts.reads_packed = Op::kReadsPacked;
  layouts.pack = pack<Op>;
}

template <class Op>
struct ProductTiles {
  template <int kRows, int kVectors>
  static constexpr auto run = multiply_tile<Op, kRows, kVectors>;
};

template <class Op>
MicroKernel describe(std::int64_t (*probe)(Index) = peak<Op>) {
  MicroKernel kernel{};
  describe_layouts<Op>(kernel);
  add_tiles<ProductTiles<Op>, Op::kVectors>(kernel.tile);
  kernel.streams = multiply_streams<Op>;
  kernel.has_column_offsets = Op::kColumnOffsets;
  kernel.longest_run = kFlushesInLoop<Op> ? 0 : Op::kFlushSteps;
  kernel.peak = probe;
  if constexpr (Op::kWeightBias != 0) kernel.row_offset = Op::row_offset;
  return kernel;
}

}  // namespace
}  // namespace tierbench
