// Attention's softmax and packing in plain C++.
#include "simd/attention.h"

#include "portable/extend.h"

namespace tierbench {

void add_portable_attention(AttentionKernels& set) { add_attention<Extend>(set); }

}  // namespace tierbench
