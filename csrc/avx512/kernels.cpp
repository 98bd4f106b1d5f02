// AVX-512 F, BW, DQ and VL: Skylake's server cores and later. VNNI and VPOPCNTDQ replace its integer kernels.
#include "avx512/extend.h"
#include "simd/base.h"
#include "x86/lookup.h"
#include "x86/pairs.h"

namespace tierbench {

void add_avx512(ProductKernels& set) {
  add_base<Avx512>(set);
  add_pair_products<Avx512>(set);
  add_lookup_products<Avx512>(set);
}

}  // namespace tierbench
