// The epilogues and passes that gain from AVX-512 BF16.
#include "avx512/bf16.h"
#include "simd/finish.h"

namespace tierbench {

void add_avx512_bf16_passes(PassKernels& set) { add_finishes<ConvertToBf16>(set); }

}  // namespace tierbench
