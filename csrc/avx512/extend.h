// Conversions between 32-bit lanes and narrower types, and the other intrinsics that templates need, in
// AVX-512.
#pragma once

#include "simd/targets.h"
#include "x86/intrinsics.h"

namespace tierbench {
namespace {

struct Avx512 {
#ifdef TIERBENCH_SIMDE  // which lacks these conversions
  static F32 bf16(const Byte* source) {
    return F32(__builtin_convertvector(load<Halves>(source), U32) << 16);
  }
  static I32 bytes(const Byte* source) {
    return __builtin_convertvector(load<Vector<std::int8_t, kLanes>>(source), I32);
  }
  static F32 fp16(const Byte* source) {
    const __m256 both[] = {_mm256_cvtph_ps(load<__m128i>(source)),
                           _mm256_cvtph_ps(load<__m128i>(source + 16))};
    return load<F32>(both);
  }
  static auto low_bytes(I32 value) { return __builtin_convertvector(value, Vector<Byte, kLanes>); }
  static Halves low_halves(U32 value) { return __builtin_convertvector(value, Halves); }
  static Halves to_fp16(F32 value) { return low_halves(round_to_fp16(value)); }
#else
  static TIERBENCH_INLINE F32 bf16(const Byte* source) {
    return F32(U32(_mm512_cvtepu16_epi32(load<__m256i>(source))) << 16);
  }
  static TIERBENCH_INLINE I32 bytes(const Byte* source) {
    return I32(_mm512_cvtepi8_epi32(load<__m128i>(source)));
  }
  static TIERBENCH_INLINE F32 fp16(const Byte* source) { return F32(_mm512_cvtph_ps(load<__m256i>(source))); }
  static TIERBENCH_INLINE __m128i low_bytes(I32 value) { return _mm512_cvtepi32_epi8(__m512i(value)); }
  static TIERBENCH_INLINE Halves low_halves(U32 value) {
    return Halves(_mm512_cvtepi32_epi16(__m512i(value)));
  }
  static TIERBENCH_INLINE Halves to_fp16(F32 value) {
    return Halves(_mm512_cvtps_ph(__m512(value), _MM_FROUND_TO_NEAREST_INT));
  }
#endif

  static TIERBENCH_INLINE unsigned below(I32 a, I32 b) {
    return _mm512_cmpgt_epi32_mask(__m512i(b), __m512i(a));
  }

  // Gives a function that replaces each byte of a vector by that entry of a table of 256.
  // Without VBMI the smallest unit to permute is two bytes, so each look-up fetches a pair of entries.
  static TIERBENCH_INLINE auto translator(const Byte* table) {
    return [=](U8 bytes) __attribute__((always_inline)) {
      const auto entry = [&](U16 index) __attribute__((always_inline)) {
        const auto pair = [&](const Byte* half) __attribute__((always_inline)) {
          return U16(
              _mm512_permutex2var_epi16(load<__m512i>(half), __m512i(index >> 1), load<__m512i>(half + 64)));
        };
        return (index < 128 ? pair(table) : pair(table + 128)) >> (index << 3 & 8);
      };
      return U8((entry(U16(bytes) & 0xff) & 0xff) | entry(U16(bytes) >> 8) << 8);
    };
  }

  static TIERBENCH_INLINE U32 bytes_to_words(const Byte* source) {
    return U32(_mm512_cvtepi8_epi16(load<__m256i>(source)));
  }
  static TIERBENCH_INLINE U32 word_pairs(U32 a, U32 b) {
    return U32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  }
  static TIERBENCH_INLINE U32 byte_pairs(U32 a, U32 b) {
    return U32(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
  }

  static TIERBENCH_INLINE U8 table(const Byte* source) {
    return U8(_mm512_broadcast_i32x4(load<__m128i>(source)));
  }
  static TIERBENCH_INLINE U8 look_up(U8 table, U8 at) {
    return U8(_mm512_shuffle_epi8(__m512i(table), __m512i(at)));
  }
};

}  // namespace
}  // namespace tierbench
