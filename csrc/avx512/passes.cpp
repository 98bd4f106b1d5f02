// The epilogues and passes in AVX-512.
#include "simd/passes.h"

#include "avx512/extend.h"

namespace tierbench {

void add_avx512_passes(PassKernels& set) { add_passes<Avx512>(set); }

}  // namespace tierbench
