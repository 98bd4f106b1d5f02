// Both products are transposed. A panel of queries is packed as weights and multiplied by rows of keys, which
// gives a column of scores for each query. The softmax runs down those columns, and leaves them in the layout
// of packed weights, to be multiplied by the rows of the transposed values.
//
// A task takes some panels of one key-value head. It stages a chunk of keys and values that fits L2, and each
// panel goes through the chunk a block at a time. Floats keep a running maximum, and rescale their outputs
// when it rises. int8 rounds its probabilities, and needs the final maximum and total for that: it holds the
// scores of a whole chunk, and where there are several chunks it goes through the keys twice.
#include "attention.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "driver.h"
#include "isa.h"

namespace tierbench {
namespace {

constexpr Index kMostColumns = 64;     // of a panel
constexpr Index kBlockRowBytes = 384;  // a full panel's weights for a block then take half of L1
constexpr Index kMostIntegerKeys = 12 * kBlockRowBytes;  // of a chunk
constexpr Index kMostChunkBytes = 4 << 20;
constexpr Index kMostPanelsBytes = 4 << 20;  // of a task
constexpr float kLeeway = 8;                 // weights may reach 2^8, so that the outputs are seldom rescaled
constexpr std::int32_t kNoOffsets[kMostColumns] = {};

// fp16, and bf16 where no instruction multiplies it, are widened once as they are staged.
Precision product_precision(const KernelSet& kernels, Precision precision) {
  return precision == kInt8 || (precision == kBf16 && kernels.product[kBf16].depth > 1) ? precision : kFp32;
}

Reading reading_of(Precision precision, bool widens) {
  if (precision == kBf16) return widens ? Reading::kWidenBf16 : Reading::kHalves;
  if (precision == kFp16) return Reading::kWidenFp16;
  return precision == kInt8 ? Reading::kBytes : Reading::kWords;
}

// What a panel keeps from one chunk to the next. Its outputs and its packed queries follow it.
struct alignas(kCacheLine) PanelState {
  float maxima[kMostColumns], totals[kMostColumns];
  float code_totals[kMostColumns];
  std::int32_t offsets[kMostColumns];
  std::int32_t firsts[kMostColumns], ends[kMostColumns];  // of the keys that each column sees
  bool started;                                           // the outputs hold sums
};

}  // namespace

Attention attention_from(const std::string& precision, const std::vector<double>& fields) {
  std::size_t used = 0;
  const auto real = [&] { return static_cast<float>(fields.at(used++)); };
  const auto whole = [&] { return static_cast<Index>(fields.at(used++)); };
  const auto strides = [&] { return Strides{whole(), whole(), whole(), whole(), whole()}; };
  const auto qparams = [&] { return Quantization{real(), static_cast<int>(whole())}; };
  return {precision_named(precision),
          whole(),
          whole(),
          whole(),
          whole(),
          whole(),
          whole(),
          whole(),
          whole(),
          whole(),
          real(),
          strides(),
          strides(),
          strides(),
          strides(),
          strides(),
          qparams(),
          qparams(),
          qparams(),
          qparams(),
          qparams(),
          Output(whole()),
          real(),
          real(),
          Activation(whole())};
}

AttentionDriver::AttentionDriver(const Machine& machine, const Attention& problem)
    : machine_(machine),
      problem_(problem),
      kernel_(machine.kernels.product[product_precision(machine.kernels, problem.precision)]),
      integer_(problem.precision == kInt8),
      group_(problem.heads / problem.key_heads),
      columns_(problem.queries * group_),
      dots_(columns_ <= kMostDotColumns && problem.key.depth == 1),
      reading_(reading_of(problem.precision, dots_ || kernel_.depth == 1)),
      host_bytes_(value_bytes(problem.precision)),
      read_bytes_(reading_ >= Reading::kWidenFp16 ? 4 : host_bytes_),
      width_(kernel_.vectors * kernel_.vector_columns),
      key_bytes_(round_up(problem.key_depth * read_bytes_, kStepPadding)),
      block_(kBlockRowBytes / (dots_ ? 4 : read_bytes_)) {
  const Index staged_bytes = key_bytes_ + problem.value_depth * read_bytes_;
  const Index chunk_bytes = std::min(machine.l2_bytes * 3 / 4, kMostChunkBytes);
  const Index most = integer_ ? kMostIntegerKeys : round_up(chunk_bytes / staged_bytes + 1, block_);
  chunk_ = round_up(divide_up(problem.keys, divide_up(problem.keys, most)), block_);
  panel_bytes_ = sizeof(PanelState) + round_up(width_ * 4 * problem.value_depth, kCacheLine) +
                 std::max(round_up(width_ * key_bytes_, kCacheLine),
                          kMostDotColumns * round_up(4 * problem.key_depth, kCacheLine));
  in_order_.resize(std::max(problem.value_depth, block_));
  std::iota(in_order_.begin(), in_order_.end(), 0);
  divide_work();
  lay_out_scratch();
}

void AttentionDriver::divide_work() {
  const Index heads = problem_.batch * problem_.key_heads;
  const Index vectors = divide_up(columns_, kernel_.vector_columns);
  threads_ = machine_.useful_threads(1.0 * heads * vectors * problem_.keys *
                                     (problem_.key_depth + problem_.value_depth) / kernel_.depth);
  const Index for_threads = panel_splits(heads, vectors, threads_);
  panels_ = std::min(vectors, round_up(divide_up(vectors, kernel_.vectors), for_threads));
  const Index for_memory = chunk_ < problem_.keys ? divide_up(panels_ * panel_bytes_, kMostPanelsBytes) : 1;
  splits_ = std::min(panels_, round_up(for_memory, for_threads));
}

void AttentionDriver::lay_out_scratch() {
  scratch_bytes_ = 0;
  const auto take = [&](Index bytes) {
    const Index start = scratch_bytes_;
    scratch_bytes_ += round_up(bytes, kCacheLine) + kCacheLine;  // staging may go a line too far
    return start;
  };
  const Index depth = std::max(problem_.key_depth, problem_.value_depth);
  const Index staged_keys = dots_ ? 0 : chunk_ * (integer_ ? kernel_.unit_bytes : 1);
  scratch_ = {take(staged_keys * key_bytes_),
              take(staged_keys * problem_.value_depth * read_bytes_),
              take(4 * chunk_),
              take(4 * problem_.value_depth),
              take(4 * block_ * round_up(std::max(depth, width_), kCacheLine)),
              take(4 * block_ * width_),
              take(4 * (integer_ ? chunk_ : block_) * width_),
              take(read_bytes_ * block_ * width_),
              take(4 * problem_.value_depth * width_),
              take(sizeof(Byte*) * in_order_.size()),
              take(chunk_ / block_),
              take((chunk_ < problem_.keys ? divide_up(panels_, splits_) : 1) * panel_bytes_)};
}

// Panels differ by at most a vector, since a narrow last one could not keep the multipliers busy.
AttentionDriver::Span AttentionDriver::columns_of(Index panel) const {
  const Index lanes = kernel_.vector_columns, vectors = divide_up(columns_, lanes);
  return {lanes * share_start(vectors, panels_, panel),
          std::min(columns_, lanes * share_start(vectors, panels_, panel + 1))};
}

// The keys that any of the columns sees, from the start of a step.
AttentionDriver::Span AttentionDriver::keys_of(Span columns) const {
  const Index first = std::max<Index>(0, columns.first / group_ + problem_.first_seen);
  const Index end = std::min(problem_.keys, (columns.end - 1) / group_ + problem_.end_seen);
  return first < end ? Span{first / kStepPadding * kStepPadding, end} : Span{0, 0};
}

std::string AttentionDriver::variant() const {
  return std::string(kernel_.name) + (dots_ ? ", attention by dot products" : ", attention");
}

std::int64_t AttentionDriver::executed_macs() const {
  std::int64_t pairs = 0;
  for (Index panel = 0; panel < panels_; ++panel) {
    pairs += columns_of(panel).count() * keys_of(columns_of(panel)).count();
  }
  const Index key_sweeps = integer_ && chunk_ < problem_.keys ? 2 : 1;
  return pairs * problem_.batch * problem_.key_heads *
         (key_sweeps * problem_.key_depth + problem_.value_depth);
}

class AttentionDriver::Task {
 public:
  Task(const AttentionDriver& plan, const AttentionOperands& operands, Byte* scratch, Index head)
      : plan_(plan),
        problem_(plan.problem_),
        kernel_(plan.kernel_),
        code_(plan.machine_.kernels.attention),
        operands_(operands),
        memory_(scratch),
        places_(plan.scratch_),
        batch_(head / problem_.key_heads),
        head_(head % problem_.key_heads),
        reading_(static_cast<int>(plan.reading_)),
        widening_(plan.integer_ ? kernel_.unit_bytes : 1),
        unsigned_shift_(kernel_.has_column_offsets ? 128 : 0) {
    unit_ = problem_.query_qparams.scale * problem_.key_qparams.scale;
    score_scale_ = problem_.scale * (problem_.score_qparams.scale ? problem_.score_qparams.scale : unit_);
    softmax_scale_ = operands.mask ? 1 : score_scale_;
  }

  void run(Index split) {
    // Under a causal mask later panels cost more, so the tasks take turns. Under a window, each would then
    // stage all the keys.
    const bool in_turns = problem_.first_seen <= -problem_.queries;
    const Index first = in_turns ? split : share_start(plan_.panels_, plan_.splits_, split);
    const Index end = in_turns ? plan_.panels_ : share_start(plan_.panels_, plan_.splits_, split + 1);
    const Index chunks = divide_up(problem_.keys, plan_.chunk_);
    const Index turns = plan_.integer_ && chunks > 1 ? 2 * chunks : chunks;
    for (Index turn = 0; turn < turns; ++turn) {
      chunk_first_ = turn % chunks * plan_.chunk_;
      std::memset(at(places_.staged), 0, plan_.chunk_ / plan_.block_);
      for (Index panel = first, slot = 0; panel < end;
           panel += in_turns ? plan_.splits_ : 1, slot += chunks > 1) {
        select(panel, slot);
        if (turn == 0) start_panel();
        const Span keys = plan_.keys_of(columns_).within({chunk_first_, chunk_first_ + plan_.chunk_});
        if (keys.count() > 0) {
          plan_.integer_ ? attend_in_int8(keys, turn < chunks, turn >= turns - chunks) : attend(keys);
        }
        if (turn == turns - 1) finish_panel();
      }
    }
  }

 private:
  template <class T = Byte>
  T* at(Index place) const {
    return reinterpret_cast<T*>(memory_ + place);
  }
  const Byte* key_at(Index key) const {
    return operands_.key + problem_.key.at(batch_, head_, key) * plan_.host_bytes_;
  }
  const Byte* value_at(Index key) const {
    return operands_.value + problem_.value.at(batch_, head_, key) * plan_.host_bytes_;
  }
  // Calls use(i, place) for each column of the panel, with where an operand has that query and head.
  template <class Use>
  void for_each_column(const Strides& strides, Use use) const {
    Index query = columns_.first / plan_.group_, member = columns_.first % plan_.group_;
    for (Index i = 0; i < columns_.count(); ++i) {
      use(i, strides.at(batch_, head_ * plan_.group_ + member, query));
      if (++member == plan_.group_) member = 0, ++query;
    }
  }
  template <class Use>
  void for_each_block(Span keys, Use use) const {
    for (Index first = keys.first / plan_.block_ * plan_.block_; first < keys.end; first += plan_.block_) {
      use(keys.within({first, first + plan_.block_}));
    }
  }

  void select(Index panel, Index slot) {
    columns_ = plan_.columns_of(panel);
    vectors_ = divide_up(columns_.count(), kernel_.vector_columns);
    width_ = vectors_ * kernel_.vector_columns;
    state_ = at<PanelState>(places_.panels + slot * plan_.panel_bytes_);
    outputs_ = {reinterpret_cast<float*>(state_ + 1), problem_.value_depth, vectors_};
    queries_ = outputs_.data + problem_.value_depth * width_;
  }

  void start_panel() {
    *state_ = {};
    std::fill_n(state_->maxima, width_, -FLT_MAX);  // finite, so that a score of -inf has no weight
    if (plan_.integer_ || plan_.dots_ || plan_.keys_of(columns_).count() == 0) {
      std::fill_n(outputs_.data, outputs_.rows * width_, 0.0f);  // otherwise the first product stores them
    }
    for_each_column({0, 0, 0, 1, 0}, [&](Index i, Index query) {
      state_->firsts[i] = query + problem_.first_seen;
      state_->ends[i] = query + problem_.end_seen;
    });
    plan_.dots_ ? widen_queries() : pack_queries();
  }

  void read_queries(Byte* target, Index stride) const {
    if (plan_.group_ == 1) {
      return code_.copy[reading_](
          {operands_.query + problem_.query.at(batch_, head_, columns_.first) * plan_.host_bytes_,
           problem_.query.token * plan_.host_bytes_, columns_.count(), problem_.key_depth, target, stride});
    }
    for_each_column(problem_.query, [&](Index i, Index place) {
      const Byte* query = operands_.query + place * plan_.host_bytes_;
      code_.copy[reading_]({query, 0, 1, problem_.key_depth, target + i * stride, 0});
    });
  }

  void widen_queries() const {
    const Index pitch = round_up(problem_.key_depth, kernel_.vector_columns);
    if (!plan_.integer_) return read_queries(reinterpret_cast<Byte*>(queries_), 4 * pitch);
    std::fill_n(queries_, columns_.count() * pitch, 0.0f);
    for_each_column(problem_.query, [&](Index i, Index place) {
      for (Index d = 0; d < problem_.key_depth; ++d) {
        queries_[i * pitch + d] =
            static_cast<std::int8_t>(operands_.query[place + d]) - problem_.query_qparams.zero;
      }
    });
  }

  void pack_queries() const {
    Byte* rows = at(places_.host);
    const Index bytes = plan_.key_bytes_;
    read_queries(rows, bytes);
    std::memset(rows + columns_.count() * bytes, 0, (width_ - columns_.count()) * bytes);
    transpose_words({rows, bytes, width_, bytes / 4, reinterpret_cast<Byte*>(queries_), 4 * width_});
    reorder({queries_, bytes / 4, vectors_});
    if (!plan_.integer_) return;
    code_.sum_rows(rows, bytes, width_, problem_.key_depth, state_->offsets);
    for (Index i = 0; i < width_; ++i) {
      state_->offsets[i] *= -(problem_.key_qparams.zero + unsigned_shift_);
    }
  }

  void transpose_words(const Move& move) const { code_.transpose[static_cast<int>(Reading::kWords)](move); }

  // From words to the kernel's own layout of weights, if that is another.
  void reorder(Columns words) const {
    if (kernel_.weight_bytes == 8 * kernel_.vector_columns) code_.pair_words(words);
    if (widening_ == 2) code_.split_words(words);
  }

  Byte* staged_key(Index key) const {
    return at(places_.keys + (key - chunk_first_) * plan_.key_bytes_ * widening_);
  }
  // Values are staged as (block, depth, key).
  Byte* staged_value(Index key) const {
    const Index within = key % plan_.block_, block = key - within - chunk_first_;
    return at(places_.values + (block * problem_.value_depth + within) * plan_.read_bytes_ * widening_);
  }

  // Stages the block of this key, unless an earlier panel has.
  void stage(Index key) const {
    Byte& staged = at(places_.staged)[(key - chunk_first_) / plan_.block_];
    if (staged) return;
    staged = true;
    const Index first = key - key % plan_.block_, count = std::min(plan_.block_, problem_.keys - first);
    const Index bytes = plan_.host_bytes_, depth = problem_.key_depth;
    Byte* host = at(places_.host);
    Byte* keys = kernel_.stage_copies ? staged_key(first) : host;
    if (problem_.key.depth == 1) {
      code_.copy[reading_]({key_at(first), problem_.key.token * bytes, count, depth, keys, plan_.key_bytes_});
    } else {
      code_.transpose[reading_](
          {key_at(first), problem_.key.depth * bytes, depth, count, keys, plan_.key_bytes_});
    }
    if (plan_.integer_) {
      std::int32_t* offsets = at<std::int32_t>(places_.key_offsets) + first - chunk_first_;
      if (problem_.query_qparams.zero != 0) code_.sum_rows(keys, plan_.key_bytes_, count, depth, offsets);
      for (Index i = 0; i < count; ++i) {
        offsets[i] = -problem_.query_qparams.zero * (offsets[i] - depth * problem_.key_qparams.zero);
      }
    }
    if (!kernel_.stage_copies) kernel_.stage(host, 1, count * plan_.key_bytes_, staged_key(first));
    code_.transpose[reading_]({value_at(first), problem_.value.token * bytes, count, problem_.value_depth,
                               kernel_.stage_copies ? staged_value(first) : host, kBlockRowBytes});
    if (!kernel_.stage_copies)
      kernel_.stage(host, 1, problem_.value_depth * kBlockRowBytes, staged_value(first));
  }

  // Multiplies evenly spaced rows by a panel of weights.
  void multiply(const Byte* first, Index stride, Index rows, Index depth, const void* weights, void* sums,
                bool accumulate) const {
    const Byte** starts = at<const Byte*>(places_.rows);
    const Index* order = plan_.in_order_.data();
    for (Index r = 0; r < rows; ++r) {
      starts[r] = first + r * stride;
    }
    const Run run{0, divide_up(depth, kernel_.depth), 0};
    Tile tile{};
    tile.runs = &run;
    tile.runs_end = &run + 1;
    tile.weights = static_cast<const Byte*>(weights);
    tile.prefetch = {reinterpret_cast<std::uintptr_t>(first + kernel_.rows * stride),
                     kernel_.rows * stride / run.steps, 0, true};
    tile.out = static_cast<Byte*>(sums);
    tile.out_stride = 4 * width_;
    tile.accumulate = accumulate;
    tile.column_offsets = kNoOffsets;
    // The tiles differ by at most a row, as the panels do by a vector.
    const Index tiles = divide_up(rows, kernel_.rows), height = rows / tiles, taller = rows % tiles;
    const auto call = [&](Index count, Index each, Index row) {
      tile.count = count;
      tile.rows = starts + row;
      tile.out_rows = order + row;
      if (count > 0) kernel_.tile[each - 1][vectors_ - 1](tile);
    };
    call(taller, height + 1, 0);
    tile.prefetch.start += taller * (height + 1) * stride;
    call(tiles - taller, height, taller * (height + 1));
  }

  // Finds the masked scores of keys within one block, and raises the maxima to them.
  void score(Span keys, float* target) const {
    const Columns scores{target, keys.count(), vectors_};
    Offsets offsets{};
    if (plan_.dots_) {
      code_.dot_keys[reading_](
          {key_at(keys.first), problem_.key.token * plan_.host_bytes_, problem_.key_depth,
           problem_.key_qparams.zero, static_cast<int>(columns_.count())},
          queries_, scores);
    } else {
      stage(keys.first);
      multiply(staged_key(keys.first), plan_.key_bytes_ * widening_, keys.count(), problem_.key_depth,
               queries_, target, false);
      offsets = {at<std::int32_t>(places_.key_offsets) + keys.first - chunk_first_, state_->offsets};
    }
    if (plan_.integer_) code_.dequantize(scores, offsets, unit_, problem_.score_qparams);
    if (operands_.mask) add_mask(keys, scores);
    if (keys.first < state_->firsts[columns_.count() - 1] || keys.end > state_->ends[0]) {
      code_.hide(scores, keys.first, state_->firsts, state_->ends);
    }
    code_.raise_maxima(scores, state_->maxima);
  }

  void add_mask(Span keys, Columns scores) const {
    const Strides& strides = problem_.mask;
    const float* mask = operands_.mask + keys.first;
    if (strides.token == 0 && (strides.head == 0 || plan_.group_ == 1)) {
      return code_.add_key_mask(scores, score_scale_, mask + strides.at(batch_, head_, 0));
    }
    float* rows = at<float>(places_.host);
    const Index count = keys.count();
    for_each_column(strides,
                    [&](Index i, Index place) { std::copy_n(mask + place, count, rows + i * count); });
    std::fill(rows + columns_.count() * count, rows + width_ * count, 0.0f);
    transpose_words({at(places_.host), 4 * count, width_, count, at(places_.mask), 4 * width_});
    code_.add_mask(scores, score_scale_, at<float>(places_.mask));
  }

  // Fills the weights up with zeros to whole steps.
  Columns padded(float* weights, Index keys) const {
    const Index rows = round_up(keys, kStepPadding / plan_.read_bytes_);
    std::fill(weights + keys * width_, weights + rows * width_, 0.0f);
    return {weights, rows, vectors_};
  }

  void add_values(Span keys, float* weights) const {
    code_.add_values[reading_](
        {value_at(keys.first), problem_.value.token * plan_.host_bytes_, problem_.value_depth,
         problem_.value_qparams.zero, static_cast<int>(columns_.count())},
        {weights, keys.count(), vectors_}, outputs_.data);
  }

  void multiply_values(Span keys, const void* weights, void* sums, bool accumulate) const {
    multiply(staged_value(keys.first), kBlockRowBytes * widening_, problem_.value_depth, keys.count(),
             weights, sums, accumulate);
  }

  void attend(Span seen) const {
    float* weights = at<float>(places_.scores);
    for_each_block(seen, [&](Span keys) {
      float before[kMostColumns];
      std::copy_n(state_->maxima, kMostColumns, before);
      score(keys, weights);
      const bool started = std::exchange(state_->started, true);
      code_.rebase({outputs_.data, started ? outputs_.rows : 0, vectors_}, softmax_scale_, kLeeway, before,
                   state_->maxima, state_->totals);
      code_.exponentiate({weights, keys.count(), vectors_}, softmax_scale_, state_->maxima, state_->totals);
      if (plan_.dots_) return add_values(keys, weights);
      if (plan_.read_bytes_ == 4) return multiply_values(keys, weights, outputs_.data, started);
      const Columns whole = padded(weights, keys.count());
      code_.to_bf16(whole, at(places_.words));
      reorder({at<float>(places_.words), whole.rows / 2, vectors_});
      multiply_values(keys, at(places_.words), outputs_.data, started);
    });
  }

  void attend_in_int8(Span seen, bool adds_totals, bool adds_outputs) {
    const auto weights_of = [&](Span keys) {
      return at<float>(places_.scores) + (keys.first - seen.first) * width_;
    };
    float before[kMostColumns], ignored[kMostColumns] = {};
    std::copy_n(state_->maxima, kMostColumns, before);
    for_each_block(seen, [&](Span keys) { score(keys, weights_of(keys)); });
    code_.rebase({nullptr, 0, vectors_}, softmax_scale_, 0, before, state_->maxima, state_->totals);
    for_each_block(seen, [&](Span keys) {
      code_.exponentiate({weights_of(keys), keys.count(), vectors_}, softmax_scale_, state_->maxima,
                         adds_totals ? state_->totals : ignored);
    });
    if (!adds_outputs) return;

    const Quantization qparams = problem_.probability_qparams;
    const int zero = qparams.scale ? qparams.zero : -128;
    float factors[kMostColumns], code_totals[kMostColumns] = {};
    for (Index i = 0; i < width_; ++i) {
      factors[i] = qparams.scale ? 1 / (qparams.scale * std::max(state_->totals[i], 1.0f)) : 255;
    }
    for_each_block(seen, [&](Span keys) {
      const Columns whole = padded(weights_of(keys), keys.count());
      code_.to_int8(whole, factors, zero, code_totals, plan_.dots_ ? nullptr : at(places_.words));
      if (plan_.dots_) return add_values(keys, whole.data);
      reorder({at<float>(places_.words), whole.rows / 4, vectors_});
      multiply_values(keys, at(places_.words), at(places_.sums), keys.first > seen.first);
    });
    for (Index i = 0; i < width_; ++i) {
      state_->code_totals[i] += code_totals[i];
    }
    if (!plan_.dots_) add_integer_sums(seen, zero, code_totals);
  }

  // The kernel has summed p (v + shift) over whole steps of keys, and (p - zero) (v - value zero) is wanted.
  void add_integer_sums(Span seen, int zero, const float* code_totals) {
    const Span keys{seen.first, round_up(seen.end, kernel_.depth)};
    const int value_zero = problem_.value_qparams.zero;
    std::int32_t* of_rows = at<std::int32_t>(places_.value_offsets);
    if (keys.first != summed_.first || keys.end != summed_.end) {
      summed_ = keys;
      code_.sum_columns(value_at(keys.first), problem_.value.token,
                        std::min(keys.end, problem_.keys) - keys.first, problem_.value_depth, of_rows);
      for (Index d = 0; d < problem_.value_depth; ++d) {
        of_rows[d] = -zero * (of_rows[d] + unsigned_shift_ * keys.count());
      }
    }
    std::int32_t of_columns[kMostColumns];
    for (Index i = 0; i < width_; ++i) {
      of_columns[i] = -(value_zero + unsigned_shift_) * static_cast<std::int32_t>(code_totals[i]);
    }
    code_.add_sums(outputs_, at(places_.sums), {of_rows, of_columns});
  }

  void finish_panel() const {
    const float* totals = plan_.integer_ ? state_->code_totals : state_->totals;
    const float value_scale = problem_.value_qparams.scale,
                probability_scale = problem_.probability_qparams.scale;
    float factors[kMostColumns];
    for (Index i = 0; i < width_; ++i) {
      // A query that sees no key has a total of zero, and outputs of zero. Any other total is at least 1.
      factors[i] = value_scale * (probability_scale ? probability_scale : 1 / std::max(totals[i], 0.5f));
    }
    code_.scale(outputs_, factors);
    const Index depth = problem_.value_depth, stride = round_up(4 * depth, kCacheLine);
    transpose_words(
        {reinterpret_cast<const Byte*>(outputs_.data), 4 * width_, depth, width_, at(places_.host), stride});
    const Strides& result = problem_.result;
    Index rows[kMostColumns];
    for_each_column({0, result.batch / depth, result.head / depth, result.token / depth, 0},
                    [&](Index i, Index row) { rows[i] = row; });
    Problem stored{};
    stored.filters = depth;
    stored.output = problem_.output;
    stored.low = problem_.low;
    stored.high = problem_.high;
    stored.activation = problem_.activation;
    plan_.machine_.finish(stored, {operands_, nullptr, operands_.output, nullptr, nullptr}, at(places_.host),
                          stride, 0, columns_.count(), 0, depth, rows);
  }

  const AttentionDriver& plan_;
  const Attention& problem_;
  const MicroKernel& kernel_;
  const AttentionKernels& code_;
  const AttentionOperands& operands_;
  Byte* const memory_;
  const Scratch& places_;
  const Index batch_, head_;
  const int reading_;
  const Index widening_;      // of int8 values, as the kernel stages them
  const int unsigned_shift_;  // which it adds to them
  float unit_;                // of a product of a query and a key
  float score_scale_;
  float softmax_scale_;  // 1 with a mask, which is added to scores that are scaled already
  Index chunk_first_ = 0;
  Span summed_{};  // the keys of the value offsets

  // The panel in hand.
  Span columns_{};
  int vectors_ = 0;
  Index width_ = 0;
  PanelState* state_ = nullptr;
  Columns outputs_{};
  float* queries_ = nullptr;
};

void AttentionDriver::run(const AttentionOperands& operands) const {
  const auto task = [&](Index i) {
    thread_local Buffer scratch;
    Task(*this, operands, scratch.at_least(scratch_bytes_), i / splits_).run(i % splits_);
  };
  machine_.pool->run(problem_.batch * problem_.key_heads * splits_, task, threads_ > 1);
}

}  // namespace tierbench
