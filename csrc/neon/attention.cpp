// Attention's softmax and packing in NEON.
#include "simd/attention.h"

#include "neon/extend.h"

namespace tierbench {

void add_neon_attention(AttentionKernels& set) { add_attention<Extend>(set); }

}  // namespace tierbench
