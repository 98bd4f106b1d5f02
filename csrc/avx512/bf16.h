// Conversions to and from bf16, where AVX-512 has an instruction that rounds to it.
#pragma once

#include "simd/targets.h"
#include "x86/intrinsics.h"

namespace tierbench {
namespace {

#ifdef TIERBENCH_SIMDE  // which lacks these conversions
struct Extend {
  static F32 bf16(const Byte* source) {
    return F32(__builtin_convertvector(load<Halves>(source), U32) << 16);
  }
  static Halves low_halves(U32 value) { return __builtin_convertvector(value, Halves); }
};
using ConvertToBf16 = ToBf16<Extend>;
#else
struct Extend {
  static TIERBENCH_INLINE F32 bf16(const Byte* source) {
    return F32(U32(_mm512_cvtepu16_epi32(load<__m256i>(source))) << 16);
  }
};

// The instruction rounds half to even and keeps a NaN. Like vdpbf16ps, it flushes subnormals to zero.
struct ConvertToBf16 : ToBf16<Extend> {
  static TIERBENCH_INLINE Halves narrow(F32 value) { return Halves(_mm512_cvtneps_pbh(__m512(value))); }
};
#endif

}  // namespace
}  // namespace tierbench
