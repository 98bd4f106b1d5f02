// Products of int8 inputs, through an instruction that adds four byte products into each 32-bit lane.
//
// A Dot gives mac(sum, left, right), where `right` is signed and `left` is signed only if kSigned. Either may
// be what its broadcast(source) makes of four bytes.
#pragma once

#include "simd/describe.h"

namespace tierbench {
namespace {

template <class Dot, int kFlip>
struct ByteInputs : OpDefaults {
  using Weight = std::int8_t;
  static constexpr int kUnitBytes = 1;
  static constexpr int kChunkValues = kVectorBytes;
  static constexpr bool kStageCopies = kFlip == 0;

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    store(target, load<U8>(source) ^ Byte{kFlip});
  }
  static constexpr auto stage = stage_chunks<ByteInputs, Byte>;
  static TIERBENCH_INLINE auto input(const Byte* step, int field) { return Dot::broadcast(step + 4 * field); }
};

// A lane holds four consecutive weights of one column, in each of its 8 / kBits fields.
template <int kBits, int kBias>
void encode_fields(const std::int8_t (&block)[32 / kBits][kLanes], Byte* target) {
  for (int column = 0; column < kLanes; ++column) {
    std::uint32_t word = 0;
    for (int k = 0; k < 32 / kBits; ++k) {
      word |= std::uint32_t((block[k][column] + kBias) & ((1 << kBits) - 1)) << (k % 4 * 8 + k / 4 * kBits);
    }
    store(target + 4 * column, word);
  }
}

// Where one operand must be unsigned, inputs are staged 128 higher, and the column offset takes that back.
template <class Dot>
struct Int8Op : ByteInputs<Dot, Dot::kSigned ? 0 : 0x80> {
  using Input = decltype(Dot::broadcast(nullptr));
  static constexpr const char* kName = Dot::kName;
  static constexpr int kDepth = 4;
  static constexpr bool kColumnOffsets = !Dot::kSigned;
  static constexpr auto encode = encode_fields<8, 0>;

  static int column_offset(std::int8_t weight) { return -128 * weight; }
  static TIERBENCH_INLINE U32 weights(const Byte* step, int) { return load<U32>(step); }
  static TIERBENCH_INLINE U32 mac(U32 sum, Input input, U32 weights) { return Dot::mac(sum, input, weights); }
};

// 4-bit or ternary weights, stored densely. A bias makes them unsigned, so a shift and a mask unpack them.
template <class Dot, int kBits>
struct NarrowOp : ByteInputs<Dot, 0> {
  using Input = decltype(Dot::broadcast(nullptr));
  using Sum = typename Dot::Sum;
  static constexpr const char* kName = Dot::kName;
  static constexpr int kFields = 8 / kBits;
  static constexpr int kDepth = 4 * kFields;
  static constexpr int kWeightBias = kBits == 4 ? 8 : 1;
  static constexpr int kLargestWeight = kBits == 4 ? 15 : 2;
  // A 16-bit sum gains two products per field, each at least -128 x kLargestWeight.
  static constexpr int kFlushSteps =
      std::is_same_v<Sum, U32> ? 0 : 32768 / (2 * 128 * kLargestWeight * kFields);
  static constexpr auto encode = encode_fields<kBits, kWeightBias>;

  static TIERBENCH_INLINE U32 weights(const Byte* step, int field) {
    return (load<U32>(step) >> (kBits * field)) & constant<0x01010101 * ((1 << kBits) - 1)>();
  }
  static TIERBENCH_INLINE Sum mac(Sum sum, Input input, U32 weights) { return Dot::mac(sum, weights, input); }
  static TIERBENCH_INLINE Sum products(Input input, U32 weights) { return Dot::products(weights, input); }
  static TIERBENCH_INLINE void widen(Sum sum, U32 (&wide)[1]) { wide[0] = Dot::widen(sum); }

  static std::int32_t row_offset(const Byte* row, const Run* run, const Run* runs_end) {
    U32 sums{};
    std::int32_t total = 0;
    for (; run != runs_end; ++run) {
      const Byte* at = row + run->offset;
      const Byte* end = at + run->steps * kDepth;
      for (; end - at >= kVectorBytes; at += kVectorBytes) {
        sums += Dot::widen(Dot::mac(Sum{}, 0x01010101 + U32{}, load<U32>(at)));
      }
      for (; at != end; ++at) {
        total += std::int8_t(*at);
      }
    }
    for (int i = 0; i < kLanes; ++i) {
      total += std::int32_t(sums[i]);
    }
    return -kWeightBias * total;
  }
};

// A tile of one row of ternary weights, where unpacking sets the pace. Each field is only masked, and keeps a
// sum of its own, 4^field too large. That leaves no registers for more panels, so the streams, which gain
// more from being four, stay with NarrowOp. Needs an unsigned 32-bit Dot.
template <class Dot>
struct TernaryRowOp : NarrowOp<Dot, 2> {
  struct Sum {
    U32 fields[4];
    friend TIERBENCH_INLINE void hand_over(Sum& sum) { hand_over(sum.fields); }
  };
  static constexpr int kFields = 1;
  static constexpr int kFlushSteps = 16384;  // a step adds at most 4 x 128 x 128 = 2^16

  static TIERBENCH_INLINE Sum input(const Byte* step, int) {
    return {{splat_word(step), splat_word(step + 4), splat_word(step + 8), splat_word(step + 12)}};
  }
  static TIERBENCH_INLINE U32 weights(const Byte* step, int) { return pinned(load<U32>(step)); }
  static TIERBENCH_INLINE Sum mac(Sum sum, Sum input, U32 weights) {
    sum.fields[0] = Dot::mac(sum.fields[0], weights & constant<0x03030303>(), input.fields[0]);
    sum.fields[1] = Dot::mac(sum.fields[1], weights & constant<0x0c0c0c0c>(), input.fields[1]);
    sum.fields[2] = Dot::mac(sum.fields[2], weights & constant<0x30303030>(), input.fields[2]);
    sum.fields[3] = Dot::mac(sum.fields[3], weights & constant<0xc0c0c0c0>(), input.fields[3]);
    order_loads();
    return sum;
  }
  static TIERBENCH_INLINE void widen(Sum sum, U32 (&wide)[1]) {
    const auto field = [&](int i) { return U32(I32(sum.fields[i]) >> 2 * i); };
    wide[0] = field(0) + field(1) + field(2) + field(3);
  }
};

template <class Dot>
void add_ternary_row(ProductKernels& set) {
  using Op = TernaryRowOp<Dot>;
  add_tiles<ProductTiles<Op>, Op::kVectors, 1>(set.product[kTernaryInt8].tile);
  set.product[kTernaryInt8].longest_run = Op::kFlushSteps;
}

template <class Dot>
void add_narrow_products(ProductKernels& set) {
  set.product[kInt4Int8] = describe<NarrowOp<Dot, 4>>();
  set.product[kTernaryInt8] = describe<NarrowOp<Dot, 2>>();
}

}  // namespace
}  // namespace tierbench
