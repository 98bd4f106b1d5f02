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
  kSoftmax,
  kLrn,
  kMaxPool,
  kAveragePool,
  kCopy,
  kConcat
};

enum class Storage { kFloat, kFp16, kBf16, kInt8, kPackedWords, kInt32 };

struct Lrn {
  Index size;
  float alpha, beta, offset;
};

// The input under one pixel of a pool.
struct Patch {
  const Byte* input;
  Taps down, across;
  float share;  // of a tap in the mean
};

// Float targets are written in whole vectors, and need room for that. A pool's target needs none.
struct RowKernels {
  // By Storage, from kFp16 on. Only kInt8 has a zero and a step.
  void (*widen[4])(const Byte* source, Index values, int zero, float step, float* target);
  void (*combine)(Operation, const float* left, const float* right, Index values, float* target);
  void (*softmax)(const float* source, Index values, float* target);
  void (*lrn)(const float* source, Index values, Lrn, float* squares, float* target);
  // By Storage. A maximum is stored as its input is, and a mean as floats.
  void (*maximum[5])(const Patch&, Index values, Byte* target);
  void (*mean[4])(const Patch&, Index values, Byte* target);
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
