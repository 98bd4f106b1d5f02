// Attention's softmax and packing in AVX2.
#include "simd/attention.h"

#include "avx2/extend.h"

namespace tierbench {

void add_avx2_attention(AttentionKernels& set) { add_attention<Avx2>(set); }

}  // namespace tierbench
