// Binary and ternary products by population count: 32 values of the sum per lane, a set bit for a negative.
//
// Binary: dot = K - 2 x (positions whose signs differ).
// Ternary: an input is the mean of two binary ones, (x < 0) and (x <= 0), so
//          dot = (non-zero weights) - (those that differ from the first) - (from the second).
// A Count gives signs(64 bytes), add(sum, bits), and one selection in two forms: select overwrites its mask,
// and insert the bits that it keeps. Where it counts per byte, 8 a time, it also gives widen.
#pragma once

#include "simd/describe.h"

namespace tierbench {
namespace {

struct Planes {
  U32 first;
  U32 second;
  friend TIERBENCH_INLINE Planes pinned(Planes planes) {
    return {pinned(planes.first), pinned(planes.second)};
  }
};

template <class Count, int kPlanes>
struct BitOp : OpDefaults {
  using Weight = std::int8_t;
  static constexpr const char* kName = Count::kName;
  static constexpr int kDepth = 32;
  static constexpr int kUnitValues = 32;
  static constexpr int kUnitBytes = 4 * kPlanes;
  static constexpr int kChunkValues = 64;
  static constexpr int kWeightBytes = kPlanes * kVectorBytes;
  static constexpr int kFlushSteps = Count::kPerByte ? 255 / (8 * kPlanes) : 0;
  static constexpr bool kColumnOffsets = true;
  static constexpr bool kReadsPacked = true;

  static void stage_packed(const Byte* source, Index values, Byte* target) {
    __builtin_memcpy(target, source, values / kUnitValues * kUnitBytes);
  }
  static int column_offset(Weight weight) { return weight != 0; }
  static TIERBENCH_INLINE void widen(U32 sum, U32 (&wide)[1]) { wide[0] = Count::widen(sum); }

  static U32 plane(const Weight (&block)[kDepth][kLanes], int value) {
    std::uint32_t words[kLanes] = {};
    for (int k = 0; k < kDepth; ++k) {
      for (int column = 0; column < kLanes; ++column) {
        words[column] |= std::uint32_t(block[k][column] == value) << k;
      }
    }
    return load<U32>(words);
  }
};

template <class Count>
struct BinaryOp : BitOp<Count, 1> {
  static constexpr int kScale = -2;
  static constexpr bool kZeroReadsOne = true;

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    store(target, Count::signs(source));
  }
  static constexpr auto stage = stage_chunks<BinaryOp, Byte>;
  static void encode(const std::int8_t (&block)[32][kLanes], Byte* target) {
    store(target, BinaryOp::plane(block, -1));
  }
  static TIERBENCH_INLINE U32 input(const Byte* step, int) { return splat_word(step); }
  static TIERBENCH_INLINE U32 weights(const Byte* step, int) { return load<U32>(step); }
  static TIERBENCH_INLINE U32 mac(U32 sum, U32 input, U32 weights) {
    return Count::add(sum, input ^ weights);
  }
};

template <class Count>
struct TernaryOp : BitOp<Count, 2> {
  static constexpr int kScale = -1;
  static constexpr int kVectors =
      2;  // each takes two registers; fewer would not fill a byte of packed output

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    Byte lowered[64];
    for (int i = 0; i < 64; i += kVectorBytes) {
      store(lowered + i, load<U8>(source + i) - 1);
    }
    const std::uint64_t negative = Count::signs(source);
    const std::uint64_t not_positive = Count::signs(lowered);
    store(target, negative << 32 >> 32 | not_positive << 32);
    store(target + 8, negative >> 32 | not_positive >> 32 << 32);
  }
  static constexpr auto stage = stage_chunks<TernaryOp, Byte>;
  static void encode(const std::int8_t (&block)[32][kLanes], Byte* target) {
    store(target, TernaryOp::plane(block, 1));
    store(target + kVectorBytes, TernaryOp::plane(block, -1));
  }
  static TIERBENCH_INLINE Planes input(const Byte* step, int) {
    return {pinned(splat_word(step)), pinned(splat_word(step + 4))};
  }
  static TIERBENCH_INLINE Planes weights(const Byte* step, int) {
    return {load<U32>(step), load<U32>(step + kVectorBytes)};
  }
  // A negative input differs from the positive weights, and any other from the negative ones. The second
  // input is negative wherever the first is, so its selection can overwrite the first's, which saves a copy.
  static TIERBENCH_INLINE U32 mac(U32 sum, Planes input, Planes weights) {
    const U32 differing = pinned(Count::select(input.first, weights.first, weights.second));
    sum = Count::add(sum, differing);
    return Count::add(sum, Count::insert(differing, input.second, weights.first));
  }
};

template <class Count>
void add_bit_products(ProductKernels& set) {
  set.product[kBinary] = describe<BinaryOp<Count>>();
  // A ternary product takes two counts. A probe of its own would also pay for register copies, which a kernel
  // can avoid.
  set.product[kTernary] =
      describe<TernaryOp<Count>>([](Index repeats) { return peak<BinaryOp<Count>>(repeats) / 2; });
}

}  // namespace
}  // namespace tierbench
