// The epilogues and passes in AVX2.
#include "simd/passes.h"

#include "avx2/extend.h"

namespace tierbench {

void add_avx2_passes(PassKernels& set) { add_passes<Avx2>(set); }

}  // namespace tierbench
