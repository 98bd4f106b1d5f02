// AVX-512 VNNI: Cascade Lake, Zen 4 and later.
#include "x86/vnni.h"

namespace tierbench {

void add_avx512_vnni(ProductKernels& set) { add_vnni(set); }

}  // namespace tierbench
