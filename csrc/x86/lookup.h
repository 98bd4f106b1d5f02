// Binary and ternary products by table look-up, for processors with no vector population count.
//
// A nibble holds 4 binary or 2 ternary values of the sum. The input's nibble picks one of 16 tables, and one
// vpshufb looks up a vector of weight nibbles in it, one per column. An entry is at most 4, so a byte
// lasts 63 steps. Weights take a whole byte per nibble, which saves unpacking them and doubles their size.
#pragma once

#include "simd/describe.h"
#include "x86/intrinsics.h"

namespace tierbench {
namespace {

struct Tables {
  alignas(kCacheLine) Byte entries[16][16];
};

// Binary entries count differing signs. Ternary entries are the dot product plus 2; -1 is coded as 3.
constexpr Tables make_tables(bool binary) {
  Tables tables{};
  constexpr int kTernaryValues[4] = {0, 1, 0, -1};
  for (int input = 0; input < 16; ++input) {
    for (int weights = 0; weights < 16; ++weights) {
      const int dot = kTernaryValues[input & 3] * kTernaryValues[weights & 3] +
                      kTernaryValues[input >> 2] * kTernaryValues[weights >> 2];
      tables.entries[input][weights] = binary ? __builtin_popcount(input ^ weights) : dot + 2;
    }
  }
  return tables;
}

template <class Wide, bool kIsBinary>
struct LookupOp : OpDefaults {
  using Weight = std::int8_t;
  using Sum = U8;
  static constexpr const char* kName = TIERBENCH_ISA " vpshufb";
  static constexpr int kColumns = kVectorBytes;
  static constexpr int kUnitValues = kIsBinary ? 4 : 2;
  static constexpr int kDepth = kUnitValues;
  static constexpr int kUnitBytes = 1;
  static constexpr int kChunkValues = 64;
  static constexpr int kFlushSteps = 63;
  static constexpr bool kStepsInPairs = true;
  static constexpr int kScale = kIsBinary ? -2 : 1;
  static constexpr bool kColumnOffsets = true;
  static constexpr bool kZeroReadsOne = kIsBinary;
  static constexpr Tables kTables = make_tables(kIsBinary);

  static int column_offset(Weight weight) { return kIsBinary ? weight != 0 : -1; }

  // A staged byte is its table's offset: 16 x the nibble.
  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    const auto pairs = [&](int half, char mask, int factors) {
      const __m256i values = _mm256_and_si256(load<__m256i>(source + 32 * half), _mm256_set1_epi8(mask));
      return _mm256_maddubs_epi16(values, _mm256_set1_epi32(factors));
    };
    const auto pack_in_order = [](__m256i low, __m256i high) {
      return _mm256_permute4x64_epi64(_mm256_packus_epi16(low, high), 0xd8);
    };
    if constexpr (kIsBinary) {
      // Bit 1 is set in -1 alone.
      const __m256i halves = pack_in_order(pairs(0, 2, 0x40201008), pairs(1, 2, 0x40201008));
      const __m256i nibbles = _mm256_maddubs_epi16(halves, _mm256_set1_epi8(1));
      store(target, _mm256_castsi256_si128(pack_in_order(nibbles, nibbles)));
    } else {
      store(target, pack_in_order(pairs(0, 3, 0x40104010), pairs(1, 3, 0x40104010)));
    }
  }
  static constexpr auto stage = stage_chunks<LookupOp, Byte>;

  // 32 packed values as bytes, of which stage_chunk looks only at the low two bits.
  static TIERBENCH_INLINE __m256i unpack(const Byte* words) {
    const auto spread = [](const Byte* word) {
      const __m256i order = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
      const __m256i places = _mm256_set1_epi64x(0x8040201008040201);
      const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(load<int>(word)), order);
      return _mm256_cmpeq_epi8(_mm256_and_si256(bytes, places), places);
    };
    if constexpr (kIsBinary) return spread(words);
    return _mm256_or_si256(spread(words), _mm256_andnot_si256(spread(words + 4), _mm256_set1_epi8(1)));
  }
  static void stage_packed(const Byte* source, Index values, Byte* target) {
    constexpr int kWordBytes = kIsBinary ? 4 : 8;
    for (; values >= kChunkValues; values -= kChunkValues) {
      const __m256i plain[] = {unpack(source), unpack(source + kWordBytes)};
      stage_chunk(reinterpret_cast<const Byte*>(plain), target);
      source += 2 * kWordBytes;
      target += kChunkValues / kUnitValues;
    }
    if (values == 0) return;
    const __m256i plain[] = {unpack(source), __m256i{}};
    Byte staged[kChunkValues / kUnitValues];
    stage_chunk(reinterpret_cast<const Byte*>(plain), staged);
    __builtin_memcpy(target, staged, sizeof staged / 2);
  }

  // Byte j of lane i is column j x kLanes + i, so that widening needs only shifts and masks.
  static void encode(const Weight (&block)[kDepth][kColumns], Byte* target) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int part = 0; part < 4; ++part) {
        int nibble = 0;
        for (int k = 0; k < kDepth; ++k) {
          const Weight weight = block[k][part * kLanes + lane];
          nibble |= kIsBinary ? (weight < 0) << k : (weight & 3) << 2 * k;
        }
        target[4 * lane + part] = nibble;
      }
    }
  }
  static TIERBENCH_INLINE void widen(U8 sum, U32 (&wide)[4]) {
    TIERBENCH_UNROLL
    for (int part = 0; part < 4; ++part) {
      wide[part] = U32(sum) >> 8 * part & 0xff;
    }
  }

  static TIERBENCH_INLINE U8 input(const Byte* step, int) {
    return Wide::table(reinterpret_cast<const Byte*>(&kTables) + *step);
  }
  static TIERBENCH_INLINE U8 weights(const Byte* step, int) { return load<U8>(step); }
  static TIERBENCH_INLINE U8 mac(U8 sum, U8 table, U8 weights) {
    return accumulate(sum, Wide::look_up(table, weights));
  }
};

template <class Wide>
void add_lookup_products(ProductKernels& set) {
  set.product[kBinary] = describe<LookupOp<Wide, true>>();
  set.product[kTernary] = describe<LookupOp<Wide, false>>();
}

}  // namespace
}  // namespace tierbench
