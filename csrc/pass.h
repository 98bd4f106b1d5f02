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

// What `shape` and a source's strides mean depends on the operation:
//   a pool          (images, channels), with the window in `y` and `x`; no strides
//   softmax, LRN    (rows, channels); no strides
//   concat          (rows, all widths together); one stride, which is the source's width
//   any other       the output's. Only kCopy may have a last stride above 1, and it has no epilogue.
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
};

struct PassOperands : Stages {
  std::vector<const Byte*> inputs;
  Byte* output;
};

void run_pass(const Machine& machine, const Pass& pass, const PassOperands& operands);

}  // namespace tierbench
