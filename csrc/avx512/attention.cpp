// Attention's softmax and packing in AVX-512.
#include "simd/attention.h"

#include "avx512/extend.h"

namespace tierbench {

void add_avx512_attention(AttentionKernels& set) { add_attention<Avx512>(set); }

}  // namespace tierbench
