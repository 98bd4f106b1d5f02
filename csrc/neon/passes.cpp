// The epilogues and passes in NEON.
#include "simd/passes.h"

#include "neon/extend.h"

namespace tierbench {

void add_neon_passes(PassKernels& set) { add_passes<Extend>(set); }

}  // namespace tierbench
