// Depthwise int8 convolution, and groups of 2, 4 or 8 channels, by byte dot products in lanewise.h's loops.
//
// Nothing is widened. A vector's worth of channels takes a quarter of a vector as bytes, and is loaded into
// all four quarters, so each word of four channels reaches four lanes. Those lanes compute the word's four
// outputs, with zero weights for the channels of other groups, and a shuffle at the end puts the outputs in
// order. A group of 8 has two words, and so takes two diagonals.
#pragma once

#include "simd/bytes.h"
#include "simd/depthwise_bytes.h"
#include "simd/lanewise.h"

namespace tierbench {
namespace {

constexpr int kQuarterWords = kLanes / 4;

// The Dot's inputs are unsigned, so they are staged 128 higher, as in Int8Op.
template <class Dot>
struct DotLanes {
  using Lane = U32;
  static constexpr int kInputBytes = kLanes;

  static TIERBENCH_INLINE U32 input(const Byte* source) { return Dot::quarter(source); }
  static TIERBENCH_INLINE U32 mac(U32 sum, U32 input, U32 weights) {
    return pinned(Dot::mac(sum, input, weights));  // or GCC spills a sum where there are 16 registers
  }
  static TIERBENCH_INLINE U32 result(U32 sum, const std::int32_t* offsets) {
    const auto lane = [](int column) { return column % 4 * kQuarterWords + column / 4; };
    return shuffle(sum, lane) + load<U32>(offsets);
  }
};

template <class Dot, int kGroup>
struct LanewiseBytesOp : Int8Op<Dot> {
  static constexpr const char* kName = Dot::kLanewiseName;
  static constexpr int kDiagonals = (kGroup + 3) / 4;
  static constexpr int kDepth = kGroup;
  static constexpr int kWeightBytes = kDiagonals * kVectorBytes;

  static void encode(const std::int8_t (&block)[kGroup][kLanes], Byte* target) {
    for (int diagonal = 0; diagonal < kDiagonals; ++diagonal) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int word = lane % kQuarterWords;
        const int column = 4 * (word ^ diagonal) + lane / kQuarterWords;
        for (int channel = 4 * word; channel < 4 * word + 4; ++channel) {
          *target++ = channel / kGroup == column / kGroup ? block[channel % kGroup][column] : 0;
        }
      }
    }
  }
};

// `Dot` also gives quarter(source): a quarter of a vector's bytes, four times over.
template <class Dot, int kSize = 0>
void add_lanewise_bytes(ProductKernels& set) {
  if constexpr (kSize < kLanewiseSizes) {
    set.lanewise[kInt8][kSize] = describe_lanewise<LanewiseBytesOp<Dot, 1 << kSize>, DotLanes<Dot>>();
    add_lanewise_bytes<Dot, kSize + 1>(set);
  } else {
    set.lanewise[kInt8][0].depthwise = describe_depthwise<SlidingBytes<Dot>, SlidingBytes<Dot>>();
  }
}

}  // namespace
}  // namespace tierbench
