// The records through which attention calls an instruction set's softmax and packing. As in kernel.h, only
// plain data lives here.
#pragma once

#include "types.h"

namespace tierbench {

constexpr int kStepPadding = 8;  // no product kernel's step has more bytes of a host row, or more keys
constexpr int kMostDotColumns = 4;

// How host values reach a product kernel: as they are, by their size, or widened to fp32.
enum class Reading { kWords, kHalves, kBytes, kWidenFp16, kWidenBf16 };
constexpr int kReadings = 5;

// Moves a host matrix. Each row of the target is filled up with zeros to a multiple of kStepPadding bytes.
struct Move {
  const Byte* source;
  Index source_stride;
  Index rows, columns;  // of the source
  Byte* target;         // has a vector to spare
  Index target_stride;
};

// A matrix of 32-bit values with a column for each query. Its rows are whole vectors, and have no gaps.
struct Columns {
  float* data;
  Index rows;
  int vectors;
};

// A scale of zero stands for no rounding at all.
struct Quantization {
  float scale;
  int zero;
};

// What an integer sum lacks for its operands' zero points.
struct Offsets {
  const std::int32_t* of_rows;  // null if the sums are floats already, and lack nothing
  const std::int32_t* of_columns;
};

// Keys or values in host memory, which a few queries multiply in place.
struct HostRows {
  const Byte* data;
  Index stride;
  Index depth;
  int zero;
  int columns;  // at most kMostDotColumns
};

struct AttentionKernels {
  void (*copy[kReadings])(const Move&);
  void (*transpose[kReadings])(const Move&);
  // Adds up the int8 values of each row of a host matrix, or of each column.
  void (*sum_rows)(const Byte* source, Index stride, Index rows, Index columns, std::int32_t* sums);
  void (*sum_columns)(const Byte* source, Index stride, Index rows, Index columns, std::int32_t* sums);
  // Most kernels read weights as words, each of consecutive values of one column. These reorder such words
  // for the others: vpmaddwd, and Arm's matrix instructions.
  void (*split_words)(Columns);
  void (*pair_words)(Columns);

  // Makes integer sums floats, in units of `qparams.scale` if that is set. `unit` is the value of a sum of 1.
  void (*dequantize)(Columns scores, Offsets, float unit, Quantization qparams);
  // These give scores x scale + mask, for a mask of one value a row and for one laid out as the scores are.
  void (*add_key_mask)(Columns scores, float scale, const float* mask);
  void (*add_mask)(Columns scores, float scale, const float* mask);
  // Row r is key `first_key` + r, and becomes -inf in each column that sees only other keys.
  void (*hide)(Columns scores, int first_key, const std::int32_t* firsts, const std::int32_t* ends);
  void (*raise_maxima)(Columns scores, float* maxima);
  // Brings totals and outputs that were taken against `before` to `maxima`. A maximum that would change
  // them by less than 2^leeway is put back instead.
  void (*rebase)(Columns outputs, float scale, float leeway, const float* before, float* maxima,
                 float* totals);
  // Replaces each score by exp((score - maximum) x scale), and adds those to the totals.
  void (*exponentiate)(Columns scores, float scale, const float* maxima, float* totals);
  void (*to_bf16)(Columns weights, Byte* words);
  // Rounds weights x factors to int8, and adds the codes less their zero to the totals. Without `words`,
  // those differences replace the weights.
  void (*to_int8)(Columns weights, const float* factors, int zero, float* totals, Byte* words);
  void (*add_sums)(Columns outputs, const Byte* sums, Offsets);
  void (*scale)(Columns outputs, const float* factors);

  // The two products of a few queries, which are rows of whole vectors of floats. By Reading, but kHalves.
  void (*dot_keys[kReadings])(const HostRows& keys, const float* queries, Columns scores);
  void (*add_values[kReadings])(const HostRows& values, Columns weights, float* outputs);
};

void add_portable_attention(AttentionKernels&);
void add_avx2_attention(AttentionKernels&);
void add_avx512_attention(AttentionKernels&);
void add_neon_attention(AttentionKernels&);

}  // namespace tierbench
