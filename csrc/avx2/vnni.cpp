// AVX-VNNI, which needs no AVX-512: Alder Lake and Intel's later laptop and desktop cores.
#include "x86/vnni.h"

namespace tierbench {

void add_avx_vnni(ProductKernels& set) { add_vnni(set); }

}  // namespace tierbench
