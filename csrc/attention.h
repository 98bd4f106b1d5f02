// Fused attention, which holds the scores of only one panel of queries at a time.
#pragma once

#include <string>
#include <vector>

#include "problem.h"

namespace tierbench {

// Where an operand's values lie in its array, counted in values. A mask's tokens are the queries.
struct Strides {
  Index start, batch, head, token, depth;

  Index at(Index b, Index h, Index t) const { return start + b * batch + h * head + t * token; }
};

// See AttentionProblem in problem/attention.py.
struct Attention {
  Precision precision;
  Index batch, heads, key_heads, queries, keys, key_depth, value_depth;
  // Query i sees the keys from i + first_seen up to, and without, i + end_seen.
  Index first_seen, end_seen;
  float scale;
  Strides query, key, value, mask, result;  // only a key's depth may have gaps
  Quantization query_qparams, key_qparams, value_qparams, probability_qparams, score_qparams;
  Output output;
  float low, high;
  Activation activation;
};

// From the numbers that backends/native/attention.py lists.
Attention attention_from(const std::string& precision, const std::vector<double>& fields);

struct AttentionOperands : Stages {
  const Byte *query, *key, *value;
  const float* mask;  // may be null
  Byte* output;
};

class AttentionDriver {
 public:
  AttentionDriver(const Machine& machine, const Attention& problem);

  std::string variant() const;
  std::int64_t executed_macs() const;
  Index scratch_bytes() const { return scratch_bytes_; }  // of each thread
  // May be called from several threads at once.
  void run(const AttentionOperands& operands) const;

 private:
  class Task;
  struct Span {
    Index first, end;

    Index count() const { return end - first; }
    Span within(Span other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
  };
  // Where each of a thread's arrays starts in its scratch.
  struct Scratch {
    Index keys, values, key_offsets, value_offsets, host, mask, scores, words, sums, rows, staged, panels;
  };

  void divide_work();
  void lay_out_scratch();
  Span columns_of(Index panel) const;
  Span keys_of(Span columns) const;

  Machine machine_;
  Attention problem_;
  const MicroKernel& kernel_;
  bool integer_;
  Index group_;    // the heads that share their keys
  Index columns_;  // one for each query and head of a group, the heads of a query side by side
  bool dots_;      // there are so few that they multiply the keys and values in place
  Reading reading_;
  Index host_bytes_, read_bytes_;  // of a value, before and after it is read
  Index width_;                    // of a full panel, in columns
  Index key_bytes_;                // of a key or a query, as read and padded
  Index block_, chunk_;            // in keys
  Index panels_, splits_;
  int threads_;
  std::vector<Index> in_order_;  // the rows of a product
  Scratch scratch_;
  Index panel_bytes_, scratch_bytes_;
};

}  // namespace tierbench
