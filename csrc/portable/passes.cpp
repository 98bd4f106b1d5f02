// The epilogues and passes in plain C++.
#include "simd/passes.h"

#include "portable/extend.h"

namespace tierbench {

void add_portable_passes(PassKernels& set) { add_passes<Extend>(set); }

}  // namespace tierbench
