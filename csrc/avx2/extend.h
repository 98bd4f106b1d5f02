// Conversions between 32-bit lanes and narrower types, and the other intrinsics that templates need, in AVX2.
#pragma once

#include "simd/targets.h"
#include "x86/intrinsics.h"

namespace tierbench {
namespace {

struct Avx2 {
  // A broadcast is only a load, so this takes one vector instruction where extending and shifting take two.
  static TIERBENCH_INLINE F32 bf16(const Byte* source) {
    constexpr U32 kUpperHalves = 0x01008080 + 0x02020000 * U32{0, 1, 2, 3, 4, 5, 6, 7};
    return F32(look_up(table(source), U8(kUpperHalves)));
  }
  static TIERBENCH_INLINE F32 fp16(const Byte* source) { return F32(_mm256_cvtph_ps(load<__m128i>(source))); }
  static TIERBENCH_INLINE I32 bytes(const Byte* source) {
    return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(source))));
  }
  static TIERBENCH_INLINE std::int64_t low_bytes(I32 value) {
    const __m256i halves = _mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400));
    return _mm_cvtsi128_si64(
        _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
  // Each lane is below 2^16, so that nothing saturates.
  static TIERBENCH_INLINE Halves low_halves(U32 value) {
    return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(value)),
                                   _mm256_extracti128_si256(__m256i(value), 1)));
  }
  static TIERBENCH_INLINE Halves to_fp16(F32 value) {
#ifdef TIERBENCH_SIMDE  // its conversion ignores the rounding mode
    return low_halves(round_to_fp16(value));
#else
    return Halves(_mm256_cvtps_ph(__m256(value), _MM_FROUND_TO_NEAREST_INT));
#endif
  }

  static TIERBENCH_INLINE unsigned below(I32 a, I32 b) { return _mm256_movemask_ps(__m256(a < b)); }

  static TIERBENCH_INLINE U32 bytes_to_words(const Byte* source) {
    return U32(_mm256_cvtepi8_epi16(load<__m128i>(source)));
  }
  static TIERBENCH_INLINE U32 word_pairs(U32 a, U32 b) {
    return U32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }
  static TIERBENCH_INLINE U32 byte_pairs(U32 a, U32 b) {
    return U32(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
  }

  static TIERBENCH_INLINE U8 table(const Byte* source) {
    return U8(_mm256_broadcastsi128_si256(load<__m128i>(source)));
  }
  static TIERBENCH_INLINE U8 look_up(U8 table, U8 at) {
    return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(at)));
  }

  // Gives a function that replaces each byte of a vector by that entry of a table of 256.
  // vpshufb gives zero where an index has its top bit set, as all but those of one sixteenth then have.
  static TIERBENCH_INLINE auto translator(const Byte* entries) {
    return [=](U8 bytes) __attribute__((always_inline)) {
      U8 found{};
      TIERBENCH_UNROLL
      for (int first = 0; first < 256; first += 16, bytes -= 16) {
        found |=
            look_up(table(entries + first), U8(_mm256_adds_epu8(__m256i(bytes), _mm256_set1_epi8(0x70))));
      }
      return found;
    };
  }
};

}  // namespace
}  // namespace tierbench
