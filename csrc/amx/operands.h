// How each precision's operands become AMX tiles.
//
// A tile of inputs is 16 rows of 64 bytes. A tile of weights is 16 lines, and line i holds the i-th four
// bytes of the sum for each of 16 columns. AMX multiplies nothing narrower than a byte, so narrower weights
// are stored at their own width and widened a piece at a time.
#pragma once

#include "simd/describe.h"
#include "x86/intrinsics.h"

namespace tierbench {
namespace {

constexpr int kTileBytes = kMatrixRows * kCacheLine;

template <class Value>
struct WholeWeights : OpDefaults {
  using Weight = Value;
  static constexpr int kDepth = kCacheLine / sizeof(Value);
  static constexpr int kWeightBytes = kTileBytes;
  static constexpr void (*widen_weights)(const Byte*, Index, Byte*) = nullptr;

  static void encode(const Value (&block)[kDepth][kLanes], Byte* target) {
    constexpr int kPerWord = 4 / sizeof(Value);
    for (int k = 0; k < kDepth; k += kPerWord, target += kCacheLine) {
      U32 words{};
      for (int i = 0; i < kPerWord; ++i) {
        const auto row = load<Vector<std::make_unsigned_t<Value>, kLanes>>(block[k + i]);
        words |= __builtin_convertvector(row, U32) << 8 * sizeof(Value) * i;
      }
      store(target, words);
    }
  }
};

// Byte i is `set` where bit i is set, and else `clear`.
TIERBENCH_INLINE U8 choose_bytes(std::uint64_t bits, U8 set, U8 clear) {
  return U8(_mm512_mask_blend_epi8(bits, __m512i(clear), __m512i(set)));
}

// Each byte holds the same place of 8 / kBits consecutive lines, in two's complement.
template <int kBits>
struct FieldWeights : WholeWeights<std::int8_t> {
  static constexpr int kLines = 8 / kBits;
  static constexpr int kWeightBytes = kTileBytes / kLines;
  static constexpr Byte kMask = (1 << kBits) - 1;

  static void encode(const Weight (&block)[kDepth][kLanes], Byte* target) {
    Byte tile[kTileBytes];
    WholeWeights::encode(block, tile);
    for (int at = 0; at < kWeightBytes; at += kCacheLine) {
      U8 fields{};
      for (int i = 0; i < kLines; ++i) {
        fields |= (load<U8>(tile + at * kLines + i * kCacheLine) & kMask) << kBits * i;
      }
      store(target + at, fields);
    }
  }
  static void widen_weights(const Byte* source, Index tiles, Byte* target) {
    U8 values;
    for (int i = 0; i < kVectorBytes; ++i) {
      values[i] = (i & kMask / 2) - (i & (kMask / 2 + 1));
    }
    for (const Byte* end = source + tiles * kWeightBytes; source != end; source += kCacheLine) {
      const U32 fields = load<U32>(source);
      TIERBENCH_UNROLL
      for (int i = 0; i < kLines; ++i, target += kCacheLine) {
        store(target, _mm512_shuffle_epi8(__m512i(values), __m512i(fields >> kBits * i & 0x0f0f0f0f)));
      }
    }
  }
};

// A set bit is a weight of -1, and a clear one +1. That cannot express the zeros past the matrix's edge, but
// the inputs there are zeros too.
struct SignWeights : WholeWeights<std::int8_t> {
  static constexpr int kWeightBytes = kTileBytes / 8;

  static void encode(const Weight (&block)[kDepth][kLanes], Byte* target) {
    Byte tile[kTileBytes];
    WholeWeights::encode(block, tile);
    for (int line = 0; line < kMatrixRows; ++line) {
      store<std::uint64_t>(target + 8 * line, _mm512_movepi8_mask(load<__m512i>(tile + line * kCacheLine)));
    }
  }
  static void widen_weights(const Byte* source, Index tiles, Byte* target) {
    for (; tiles > 0; --tiles) {
      TIERBENCH_UNROLL
      for (int line = 0; line < kMatrixRows; ++line, source += 8, target += kCacheLine) {
        store(target, choose_bytes(load<std::uint64_t>(source), U8{} - 1, U8{} + 1));
      }
    }
  }
};

// An input format gives one step as AMX reads it, with zeros after the first `bytes`. kBytes are those of a
// whole step in the host's array.
struct PlainInputs {
  static constexpr int kBytes = kCacheLine;

  static TIERBENCH_INLINE U8 step(const Byte* source, Index bytes) {
#ifdef TIERBENCH_SIMDE  // which lacks masked loads
    return load_first<U8>(source, bytes);
#else
    if (bytes == kCacheLine) return load<U8>(source);
    return U8(_mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, source));
#endif
  }
};

// Binary (one level) or ternary (two) values in words of 32, as Compare in kernel.h describes.
template <int kLevels>
struct PackedInputs {
  static constexpr int kBytes = 8 * kLevels;

  static TIERBENCH_INLINE U8 step(const Byte* source, Index bytes) {
    const bool whole = bytes == kCacheLine;  // or else it is one word
    const auto below = [&](int level) {
      const std::uint64_t second = whole ? load<std::uint32_t>(source + 4 * (kLevels + level)) : 0;
      return load<std::uint32_t>(source + 4 * level) | second << 32;
    };
    const std::uint64_t present = whole ? ~std::uint64_t{0} : 0xffffffff;
    return choose_bytes(below(0), U8{} - 1, choose_bytes(present & ~below(kLevels - 1), U8{} + 1, U8{}));
  }
};

template <class Inputs>
void spread(const Spread& original) {
  const Spread job = original;  // or each store through a byte pointer might have changed it
  for (Index row = 0; row < job.rows; ++row) {
    const Byte* source = job.source + row * job.source_stride;
    Byte* target = job.target + row * kCacheLine;
    Index left = job.bytes;
    for (; left >= kCacheLine; left -= kCacheLine, source += Inputs::kBytes, target += job.step_stride) {
      store(target, Inputs::step(source, kCacheLine));
    }
    if (left > 0) store(target, Inputs::step(source, left));
  }
}

}  // namespace
}  // namespace tierbench
