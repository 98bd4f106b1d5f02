// The records through which the drivers call an instruction set's products.
//
// Each instruction set is compiled with its own flags and fills in these function pointers; the drivers
// never ask which one they have. Only plain data lives here: an inline function would be compiled once per
// set of flags, and the linker could pick a copy that the processor cannot run.
#pragma once

#include "types.h"

namespace tierbench {

// The floats come first. precision_named() finds one by its name in FORMATS, in precision.py.
enum Precision { kFp32, kFp16, kBf16, kInt8, kInt4Int8, kTernaryInt8, kTernary, kBinary, kPrecisions };

constexpr int kMaxTileRows = 6;
constexpr int kMaxTileVectors = 4;
constexpr int kMaxPanelColumns = 256;
constexpr int kStreams = 4;              // panels that a lone row reads side by side
constexpr Index kMostChainSteps = 2048;  // one longer chain of float additions would gather rounding error

// A stretch of the sum that is contiguous in the input, `offset` bytes from the start of a row.
struct Run {
  Index offset;
  Index steps;
  Index first_step;  // in the panel
};

// An epilogue from floats to floats, which a kernel applies to its sums while they are in registers.
struct Fused {
  bool active;
  const float* scale;  // these three may be null, and start at the kernel's first output
  const float* bias;
  const Byte* residual;  // its rows are as far apart as the output's
  float low;
  float high;
};

// Memory that later calls will need. Each step prefetches as many bytes of it as it reads of weights.
struct Prefetch {
  std::uintptr_t start;  // an integer, because it may lie past the end of an array
  Index stride;          // from one step to the next
  Index gap;             // left between the two halves of a step's cache lines
  bool sparse = false;   // a step's first line would be enough
};

// One call of a micro-kernel: tiles of a few rows of input, times one panel of packed weights, as 32-bit
// sums.
struct Tile {
  int count;                // of tiles
  const Byte* const* rows;  // of one tile after another
  Index shift;              // added to every row, to reach a group's channels
  const Run* runs;
  const Run* runs_end;
  const Byte* weights;
  Prefetch prefetch;
  Byte* out;              // whole vectors are stored
  const Index* out_rows;  // the row of `out` that each goes to
  Index out_stride;
  bool prefetches_out;
  bool accumulate;                     // add to `out`, and ignore the offsets
  const std::int32_t* column_offsets;  // corrections for what the encoding adds to each sum; from `pack`
  const std::int32_t* row_offsets;     // the same, from `row_offset`
  Fused fused;                         // never with `accumulate`
};

// Host weights, `depth` rows of `columns`, to be packed as consecutive steps of one panel.
struct Pack {
  const Byte* source;
  Index source_stride;
  Index depth;
  int columns;
  Byte* target;
  std::int32_t* column_offsets;  // added to
};

// The layouts that a kernel reads. A step is the unit of both operands: `depth` values of the sum.
struct Layouts {
  const char* name;
  int depth;
  int rows;  // of a full tile
  int vector_columns;
  int vectors;          // per full panel
  int weight_bytes;     // per vector and step
  bool lanewise;        // each lane reads its own channel, where other kernels broadcast one to all
  Output fused_output;  // the one type that a kernel with float sums stores through a Fused epilogue

  // Inputs are staged in whole units, each `unit_bytes` long and holding `unit_values`.
  int unit_values;
  int unit_bytes;
  bool stage_copies;    // staging changes nothing, so host memory may be read in place
  bool zero_reads_one;  // a bit cannot hold zero, so zero padding must be left out of the sum

  // Fills each group of `values` up to whole units with zeros. It may read and write a cache line too far.
  void (*stage)(const Byte* source, Index groups, Index values, Byte* target);
  // Of a binary or ternary kernel: stages packed values, a multiple of 32 of them, and goes no further.
  void (*stage_packed)(const Byte* source, Index values, Byte* target);
  bool reads_packed;  // packed values are its staged layout already
  void (*pack)(const Pack&);
};

struct MicroKernel : Layouts {
  bool has_column_offsets;
  int longest_run;  // in steps, where narrow sums would overflow in a longer one; else 0
  // Where set, the encoding shifts each row's sums by a constant, and this gives its correction.
  std::int32_t (*row_offset)(const Byte* row, const Run* runs, const Run* runs_end);
  void (*tile[kMaxTileRows][kMaxTileVectors])(const Tile&);  // [rows - 1][vectors - 1]
  // Tiles of the same row and its one run, over full panels that are evenly spaced. May be null.
  void (*streams)(const Tile (&)[kStreams]);
  // The kernel's arithmetic alone, on registers. Returns the multiply-accumulates done.
  std::int64_t (*peak)(Index repeats);
};

constexpr int kMatrixRows = 16;  // in one register of a matrix unit; each holds a cache line of a step

// Copies rows of host input to where a matrix unit loads them. Each row's steps go `step_stride` apart, and
// the rows of one step follow one another. A last step is filled up with zeros.
struct Spread {
  const Byte* source;
  Index source_stride;
  Index rows;
  Index bytes;  // of a row, as the unit reads it
  Byte* target;
  Index step_stride;
};

// One shape of a matrix unit's tile. Its sums stay in the unit from call to call, so a driver can do other
// work between two steps.
struct MatrixTile {
  void (*start)(const Byte* sums, Index stride);  // from zero if `sums` is null
  // The first keeps the inputs in L1 and streams the weights from L2, and the second does the reverse.
  void (*multiply[2])(const Byte* rows, Index stride, const Index* step_offsets, Index steps,
                      const Byte* weights);
  void (*store)(Byte* sums, Index stride);
};

struct MatrixKernel : Layouts {
  int speedup;  // of its peak over that of the vector kernel for the same precision
  void (*spread)(const Spread&);
  void (*spread_packed)(const Spread&);  // of a binary or ternary kernel
  // Set if weights are stored in fewer bits than the unit reads. It widens a number of vectors of a step.
  void (*widen)(const Byte* source, Index vectors, Byte* target);
  // A thread configures the unit before it uses a tile, and releases it afterwards.
  void (*configure)();
  void (*release)();
  MatrixTile tile[2][2];  // [registers of rows - 1][vectors - 1]
};

// One call of a lanewise kernel: a few pixels of an output row, over one panel of channels.
struct Strip {
  const Byte* input;    // the first pixel's first tap that is not padding
  const Byte* weights;  // of the first of the taps below
  Index pixel_stride;
  Taps down, across;
  const std::int32_t* column_offsets;
  Index kernel_width;  // the weights' taps per row, which `across` may not use all of
  Byte* out;           // whole vectors are stored
  Index out_stride;
  Fused fused;
};

constexpr int kMaxDepthwiseTaps = 7;  // along either axis
constexpr int kDepthwiseWidths = 4;

// One call of a depthwise kernel: a stretch of an output row, over at least a vector of channels.
struct DepthwiseRow {
  const Byte* rows[kMaxDepthwiseTaps];  // of input, one for each row of taps that is not left out
  Index row_count;
  Index pitch;        // bytes from one position in a row to the next
  Index inputs;       // pixels in a row. Those outside it are zero, and only fp32 input has any
  Index first_input;  // the pixel under the first tap
  Index pixels;       // at least a block. The last block overlaps the one before it
  Index channels;
  const Byte* weights;
  Index weight_stride;  // from one vector of channels to the next
  bool integer;
  Byte* out;
  Index out_stride;
  Fused fused;  // without a residual
};

// Converts a stretch of an input row, with its padding, to what a depthwise kernel reads.
struct DepthwiseStage {
  const Byte* source;  // of the first pixel that is not padding
  Index source_stride;
  const Byte* source_end;  // of the whole input
  Index pixels;
  Index first_inside, end_inside;  // the other pixels are padding
  Index channels;
  int pad_value;
  Byte* target;  // takes at most a position for each pixel
  Index pitch;
};

struct DepthwiseKernel {
  int pixels[kDepthwiseWidths];  // of a block, narrowest first
  // [taps across / 2 - 1][stride - 1][width]
  void (*row[kMaxDepthwiseTaps / 2][2][kDepthwiseWidths])(const DepthwiseRow&);
  void (*stage)(const DepthwiseStage&);
  // These two are of one vector of channels.
  void (*pack)(const Byte* source, Index tap_stride, int rows, int taps, int stride, Byte* target);
  Index (*weight_bytes)(int rows, int taps, int stride);
};

struct LanewiseKernel : Layouts {
  DepthwiseKernel depthwise;                                   // only for groups of one channel
  void (*strip[kMaxTileRows][kMaxTileVectors])(const Strip&);  // [pixels - 1][vectors - 1]
};

// Winograd's F(size x size, 3x3) for one patch. Its (size + 2)^2 planes lie `stride` floats apart.
struct Transforms {
  void (*input)(const float* const* pixels, Index channels, float* planes, Index stride);
  void (*output)(const float* planes, Index stride, int vectors, float* const* pixels);
};

// F(4x4) interpolates at 0, infinity and these two points of either sign. They balance the transforms'
// magnitudes, which leaves a fraction of the rounding error of the textbook's 1 and 2.
constexpr float kWinogradNear = 0.625f;
constexpr float kWinogradFar = 1.5f;

constexpr int kLanewiseSizes = 4;  // groups of 1, 2, 4 and 8 channels

constexpr int kReadStyles = 3;

// The peak of an instruction that may be faster than the kernel's own. The higher of the two is the roof.
struct SecondProbe {
  const char* name;  // null where there is none
  std::int64_t (*peak)(Index repeats);
};

struct ProductKernels {
  MicroKernel product[kPrecisions];
  MatrixKernel matrix[kPrecisions];  // unnamed where the processor has no matrix unit for a precision
  SecondProbe second_probe[kPrecisions];
  LanewiseKernel lanewise[kInt8 + 1][kLanewiseSizes];  // kInt8 serves all integers; unnamed where too wide
  Transforms winograd[2];                              // F(2x2), F(4x4)
  // One stream, four streams, and one with software prefetch. `bytes` is a multiple of kReadBlock.
  void (*read[kReadStyles])(const Byte* data, Index bytes, Index repeats);
};

constexpr Index kReadBlock = 4096;

// Each overwrites the entries that it has better code for.
void add_portable(ProductKernels&);
void add_avx2(ProductKernels&);
void add_avx_vnni(ProductKernels&);
void add_avx512(ProductKernels&);
void add_avx512_vnni(ProductKernels&);
void add_avx512_popcount(ProductKernels&);
void add_avx512_bf16(ProductKernels&);
void add_amx(ProductKernels&);
void add_neon(ProductKernels&);
void add_neon_dot(ProductKernels&);
void add_neon_i8mm(ProductKernels&);
void add_neon_bf16(ProductKernels&);
void add_neon_fmlal(ProductKernels&);
void add_neon_fp16(ProductKernels&);

}  // namespace tierbench
