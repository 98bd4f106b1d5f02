// Layers without weights: one pass over their inputs, a row of channels at a time.
#pragma once

#include <vector>

#include "problem.h"

namespace tierbench {

struct Source {
  Storage storage;
  std::vector<Index> strides;  // in values, along each axis of the pass; 0 to broadcast
  int zero;                    // an integer reads as (value - zero) x step
  double step;
};

// What `shape`, the sources and the details mean depends on the operation:
//   a pool          (images, channels), with the window in `y` and `x`; no strides
//   resize          the same. After the image come the arrays of a Blend for `y`, and of one for `x`.
//   overlap-add     the same, but `y` and `x` are of a transposed convolution. Each pixel of the source holds
//                   sums of (groups, taps, a group's filters). A second source, if any, is one such pixel of
//                   what they are too large by. The detail is the groups.
//   a norm          (rows, channels). An epsilon is the offset in `lrn`.
//   a reduction     (rows, 1); the source's first stride is its width
//   a rotation      the output's. The details are how many values of a row turn, and how many angles it has.
//   concat          (rows, all widths together); one stride, which is the source's width
//   gather          (tables, indices, values of an entry). The sources are the tables and the indices,
//                   and the detail is the entries of a table.
//   select          the output's. For each position of each axis but the last, the second source gives
//                   an index into the first, or -1 for the value that the third holds.
//   copy            the output's. Strides may be anything, and the detail is where the source starts.
//   any other       the output's, with last strides of 0 or 1
// Concat, select and copy have no epilogue.
struct Pass {
  Operation operation;
  std::vector<Index> shape;
  std::vector<Source> sources;
  Axis y, x;
  bool counts_padding;
  Lrn lrn;
  Output output;  // kSums stores values as they come
  float low, high;
  Activation activation;
  std::vector<Index> details;
};

struct PassOperands : Stages {
  std::vector<const Byte*> inputs;
  Byte* output;
};

void run_pass(const Machine& machine, const Pass& pass, const PassOperands& operands);

}  // namespace tierbench
