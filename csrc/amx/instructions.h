// AMX's instructions. Each takes the numbers of its tile registers as template arguments.
//
// No emulator runs them, so the test build takes a model of the same functions from tests/support/.
#pragma once

#include "simd/vector.h"

#ifdef TIERBENCH_SIMDE
#include "amx_model.h"
#else

namespace tierbench {
namespace {

TIERBENCH_INLINE void ldtilecfg(const Byte* configuration) {
  asm volatile("ldtilecfg (%0)" ::"r"(configuration) : "memory");
}

TIERBENCH_INLINE void tilerelease() { asm volatile("tilerelease"); }

template <int kTile>
TIERBENCH_INLINE void tilezero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

// A streamed tile (tileloaddt1) is not kept in L1, where it would evict the other operand.
template <int kTile, bool kStreamed = false>
TIERBENCH_INLINE void tileloadd(const Byte* source, Index stride) {
  if constexpr (kStreamed) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(source), "r"(stride), "i"(kTile) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(source), "r"(stride), "i"(kTile) : "memory");
  }
}

template <int kTile>
TIERBENCH_INLINE void tilestored(Byte* target, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(target), "r"(stride), "i"(kTile) : "memory");
}

template <int kSums, int kInputs, int kWeights>
TIERBENCH_INLINE void tdpbssd() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

template <int kSums, int kInputs, int kWeights>
TIERBENCH_INLINE void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

}  // namespace
}  // namespace tierbench

#endif
