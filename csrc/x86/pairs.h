// Products of int8 inputs without VNNI, from the two instructions that multiply and add pairs.
//
// `Wide` wraps the intrinsics of one vector width.
#pragma once

#include "simd/bytes.h"

namespace tierbench {
namespace {

// Full-range int8 would saturate vpmaddubsw's 16 bits, so both operands are widened for vpmaddwd, which is
// exact.
template <class Wide>
struct WordPairsOp : OpDefaults {
  using Weight = std::int8_t;
  static constexpr const char* kName = TIERBENCH_ISA " vpmaddwd";
  static constexpr int kFields = 2;
  static constexpr int kDepth = 4;
  static constexpr int kUnitBytes = 2;
  static constexpr int kChunkValues = kVectorBytes / 2;

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    store(target, Wide::bytes_to_words(source));
  }
  static constexpr auto stage = stage_chunks<WordPairsOp, Byte>;
  static void encode(const Weight (&block)[kDepth][kLanes], Byte* target) {
    for (int field = 0; field < kFields; ++field) {
      for (int column = 0; column < kLanes; ++column) {
        *target++ = block[2 * field][column];
        *target++ = block[2 * field + 1][column];
      }
    }
  }
  static TIERBENCH_INLINE U32 input(const Byte* step, int field) { return splat_word(step + 4 * field); }
  static TIERBENCH_INLINE U32 weights(const Byte* step, int field) {
    return Wide::bytes_to_words(step + field * kVectorBytes / 2);
  }
  static TIERBENCH_INLINE U32 mac(U32 sum, U32 input, U32 weights) {
    return accumulate(sum, Wide::word_pairs(input, weights));
  }
};

// A Dot for narrow weights, whose sums fit 16 bits for as long as NarrowOp::kFlushSteps says.
template <class Wide>
struct BytePairs {
  static constexpr const char* kName = TIERBENCH_ISA " vpmaddubsw";
  using Sum = U16;

  static TIERBENCH_INLINE U32 broadcast(const Byte* source) { return splat_word(source); }
  static TIERBENCH_INLINE U16 products(U32 left, U32 right) { return U16(Wide::byte_pairs(left, right)); }
  static TIERBENCH_INLINE U16 mac(U16 sum, U32 left, U32 right) {
    return accumulate(sum, products(left, right));
  }
  static TIERBENCH_INLINE U32 widen(U16 sum) { return Wide::word_pairs(U32(sum), constant<0x00010001>()); }
};

// One row of ternary weights, where unpacking stands between the kernel and the speed of memory. The odd
// fields are masked where they lie, which saves two shifts in three, and keep a sum that is 4 times too
// large.
template <class Wide>
struct TernaryPairsRowOp : NarrowOp<BytePairs<Wide>, 2> {
  struct Sum {
    U16 even, odd;
    friend TIERBENCH_INLINE void hand_over(Sum& sum) {
      hand_over(sum.even);
      hand_over(sum.odd);
    }
  };
  struct Inputs {
    U32 fields[4];
  };
  static constexpr int kFields = 1;
  static constexpr int kFlushSteps = 8;  // a step adds at least 4 x 8 x -128 = -2^12 to the odd sum

  static TIERBENCH_INLINE Inputs input(const Byte* step, int) {
    return {{splat_word(step), splat_word(step + 4), splat_word(step + 8), splat_word(step + 12)}};
  }
  static TIERBENCH_INLINE U32 weights(const Byte* step, int) { return pinned(load<U32>(step)); }
  static TIERBENCH_INLINE Sum mac(Sum sum, Inputs input, U32 weights) {
    TIERBENCH_UNROLL
    for (int field = 0; field < 4; field += 2) {
      if (field > 0) weights = pinned(weights) >> 4;
      sum.even = accumulate(sum.even, U16(Wide::byte_pairs(weights & 0x03030303, input.fields[field])));
      sum.odd = accumulate(sum.odd, U16(Wide::byte_pairs(weights & 0x0c0c0c0c, input.fields[field + 1])));
    }
    return sum;
  }
  static TIERBENCH_INLINE void widen(Sum sum, U32 (&wide)[1]) {
    wide[0] = BytePairs<Wide>::widen(sum.even + U16(Vector<std::int16_t>(sum.odd) >> 2));
  }
};

template <class Wide>
void add_pair_products(ProductKernels& set) {
  set.product[kInt8] = describe<WordPairsOp<Wide>>();
  add_narrow_products<BytePairs<Wide>>(set);
  set.product[kTernaryInt8].streams = multiply_streams<TernaryPairsRowOp<Wide>>;
}

}  // namespace
}  // namespace tierbench
