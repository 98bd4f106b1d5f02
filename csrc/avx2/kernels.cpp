// AVX2 with FMA and F16C: Haswell, Zen and later.
#include "avx2/extend.h"
#include "simd/base.h"
#include "x86/lookup.h"
#include "x86/pairs.h"

namespace tierbench {

void add_avx2(ProductKernels& set) {
  add_base<Avx2>(set);
  add_pair_products<Avx2>(set);
  add_lookup_products<Avx2>(set);
}

}  // namespace tierbench
