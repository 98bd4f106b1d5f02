// The records through which the drivers call an instruction set's epilogues and passes. As in kernel.h, only
// plain data lives here. They are compiled apart from the products, which take far longer.
#pragma once

#include "types.h"

namespace tierbench {

// Gives one output of a tile in double precision, before the clip.
struct Exact {
  double (*value)(const void* context, int row, int column);
  const void* context;
};

constexpr int kMostFinishRows = 96;

// In the order of ACTIVATIONS in problem/base.py, after kNone.
enum class Activation {
  kNone,
  kGelu,
  kGeluByTanh,
  kSwish,
  kHardSwish,
  kHardSigmoid,
  kLeakyRelu,
  kPrelu,
  kSigmoid,
  kTanh
};

// An activation's result is multiplied by its gain, and then its offset is added.
enum Coefficient { kAlpha, kBeta, kGain, kOffset, kCoefficients };
constexpr int kTableBytes = 256;

// Moves a tile of sums to the output, through the epilogue unless the output is kSums.
struct Finish {
  bool integer_sums;
  const Byte* sums;  // readable in whole vectors
  Index sums_stride;
  int rows;
  int columns;
  const float* scale;  // these three may be null
  const float* bias;
  const Byte* residual;
  float low;
  float high;
  Byte* out;
  const Index* out_rows;  // the row of `out` and `residual` that goes with each row of sums
  Index row_length;       // of those two, in values
  Exact exact;            // if set, it settles the int8 outputs that are too near a tie for fp32 to round
  Activation activation;
  const float* coefficients;  // these may be null too
  const float* slopes;        // of kPrelu
  const Byte* table;          // replaces each int8 output by the entry at its unsigned byte
  // Where the weights have zero points, a sum first loses its column's times the input_sums of its row of
  // `out`.
  const float* weight_zeros = nullptr;
  const float* input_sums = nullptr;
};

// Zero is always inside.
struct Range {
  float low, high;
  bool finite;
};

// Moves a tile of integer sums to the output as binary (one level) or ternary (two) values.
//
// Packed, each 32 values take a word per level, whose bits say which sums are below that level's threshold.
struct Compare {
  int levels;
  bool packed;
  const Byte* sums;  // readable in whole vectors
  Index sums_stride;
  int rows;
  int columns;                     // if packed, a multiple of 8 that fills whole vectors
  const std::int32_t* thresholds;  // of the first column; the second level's are `row_length` further on
  Byte* out;                       // the whole output
  Index first;                     // the value in it from which `out_rows` count
  const Index* out_rows;
  Index row_length;
};

// In the order of OPERATIONS in passes.py.
enum class Operation {
  kIdentity,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kSigmoid,
  kTanh,
  kNeg,
  kAbs,
  kSqrt,
  kReciprocal,
  kExp,
  kLog,
  kErf,
  kPow,
  kWhere,
  kEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kSoftmax,
  kLrn,
  kLogSoftmax,
  kLayerNorm,
  kRmsNorm,
  kRowMean,
  kRowSum,
  kRowMax,
  kRotateHalves,
  kRotatePairs,
  kMaxPool,
  kAveragePool,
  kResize,
  kOverlapAdd,
  kCopy,
  kConcat,
  kGather,
  kSelect
};

enum class Storage { kFloat, kFp16, kBf16, kInt8, kPackedWords, kInt32 };

struct Lrn {
  Index size;
  float alpha, beta, offset;
};

// The input under a run of a pool's pixels, which all have the same taps.
struct Patch {
  const Byte* input;
  Taps down, across;
  Taps pixels;
  float share;  // of a tap in the mean
};

struct RowSource {
  const Byte* data;
  Index stride;  // in bytes
  int zero = 0;  // an int8 reads as (value - zero) x step
  float step = 1;
};

// A kernel clips its results, and writes nothing between the rows.
struct RowTarget {
  float* data;
  Index stride;  // in values
  Index rows, columns;
  float low = -__builtin_inff(), high = __builtin_inff();
};

// Row r of a resized axis is the sum of `taps` rows of the source. Both arrays are (rows, taps).
struct Blend {
  Index taps;
  const std::int32_t* indices;
  const float* weights;
};

// The arrays of four or five are by Storage. Any other kernel's sources are floats, unless it only moves
// bytes.
struct RowKernels {
  // Only floats have the operations after kMul.
  void (*combine[4])(Operation, const RowSource* sources, const RowTarget&);
  void (*softmax)(bool logarithm, RowSource, const RowTarget&);
  // `squares` has room for a row, its window and a vector. The target's rows are written in whole vectors.
  void (*lrn)(RowSource, Lrn, float* squares, const RowTarget&);
  // Takes at most kMostFinishRows. The gain and the shift may be null.
  void (*standardize)(bool centres, RowSource, float epsilon, const float* gain, const float* shift,
                      const RowTarget&);
  void (*reduce)(Operation, RowSource, Index values, const RowTarget&);
  // The sources are the values, and `angles` cosines and sines for each row.
  void (*rotate)(bool pairs, const RowSource* sources, Index rotated, Index angles, const RowTarget&);

  // A maximum is stored as its input is, and a mean as floats. `stride` is the target's, in bytes.
  void (*maximum[5])(const Patch&, Index values, Byte* target, Index stride);
  void (*mean[4])(const Patch&, Index values, Byte* target, Index stride);
  // Adds all of the contiguous rows to one row of floats, or for int8 of int32.
  void (*add_up[4])(const Byte* source, Index rows, Index values, Byte* sums);
  void (*blend[4])(RowSource, Blend, const RowTarget&);
  // Adds each row to the target's, without a clip: floats, or else int32 less `excess`, which may be null.
  void (*add_to[2])(RowSource, const std::int32_t* excess, const RowTarget&);

  void (*copy)(RowSource, Index rows, Index bytes, Byte* target, Index stride);
  // Copies the rows that `indices` name, of `bytes` each. A negative index counts back from `size`.
  void (*take)(const Byte* source, Index size, const std::int32_t* indices, Index count, Index bytes,
               Byte* target);
  // Turns 2 to 4 planes, which are the source's rows, into `pixels` with that many values of `bytes`.
  void (*interleave)(RowSource, Index planes, Index pixels, Index bytes, Byte* target);
};

struct PassKernels {
  void (*finish[kOutputs])(const Finish&);  // by Output
  void (*compare)(const Compare&);
  Range (*range)(const float* source, Index values);
  // Stores round(value / step) + zero as int8. Returns the sum of those codes less their zero.
  std::int32_t (*quantize)(const float* source, Index values, float step, int zero, Byte* target);
  RowKernels rows;
};

// Each overwrites the entries that it has better code for.
void add_portable_passes(PassKernels&);
void add_avx2_passes(PassKernels&);
void add_avx512_passes(PassKernels&);
void add_avx512_bf16_passes(PassKernels&);
void add_neon_passes(PassKernels&);

}  // namespace tierbench
