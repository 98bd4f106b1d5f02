// Products of int8 inputs by vpdpbusd, which sums in 32 bits and never saturates.
#pragma once

#include "simd/bytes.h"
#include "simd/lanewise_bytes.h"
#include "x86/intrinsics.h"

namespace tierbench {
namespace {

struct Vnni {
  static constexpr const char* kName = TIERBENCH_ISA " vnni";
  static constexpr const char* kLanewiseName = TIERBENCH_ISA " vnni, lanewise";
  static constexpr bool kSigned = false;
  using Sum = U32;

  static TIERBENCH_INLINE U32 broadcast(const Byte* source) { return splat_word(source); }
  static TIERBENCH_INLINE U32 mac(U32 sum, U32 left, U32 right) {
#if defined(TIERBENCH_SIMDE) && defined(TIERBENCH_AVX512)
    sum = U32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(left), __m512i(right)));
#elif defined(TIERBENCH_SIMDE)
    sum = U32(_mm256_dpbusd_epi32(__m256i(sum), __m256i(left), __m256i(right)));
#elif defined(TIERBENCH_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else  // the assembler would choose AVX-512's encoding of the same name
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#endif
    return sum;
  }
  static TIERBENCH_INLINE U32 widen(U32 sum) { return sum; }
  static TIERBENCH_INLINE U32 quarter(const Byte* source) {
#ifdef TIERBENCH_AVX512
    return U32(_mm512_broadcast_i32x4(load<__m128i>(source)));
#else
    return U32(load<std::uint64_t>(source) + Vector<std::uint64_t>{});
#endif
  }
  template <int kBytes>
  static TIERBENCH_INLINE void interleave(U32 first, U32 second, U32 (&both)[2]) {
#ifdef TIERBENCH_AVX512
    const auto a = __m512i(first), b = __m512i(second);
    both[0] = U32(kBytes == 1 ? _mm512_unpacklo_epi8(a, b) : _mm512_unpacklo_epi16(a, b));
    both[1] = U32(kBytes == 1 ? _mm512_unpackhi_epi8(a, b) : _mm512_unpackhi_epi16(a, b));
#else
    const auto a = __m256i(first), b = __m256i(second);
    both[0] = U32(kBytes == 1 ? _mm256_unpacklo_epi8(a, b) : _mm256_unpacklo_epi16(a, b));
    both[1] = U32(kBytes == 1 ? _mm256_unpackhi_epi8(a, b) : _mm256_unpackhi_epi16(a, b));
#endif
  }
};

void add_vnni(ProductKernels& set) {
  set.product[kInt8] = describe<Int8Op<Vnni>>();
  add_narrow_products<Vnni>(set);
  add_ternary_row<Vnni>(set);
  add_lanewise_bytes<Vnni>(set);
}

}  // namespace
}  // namespace tierbench
