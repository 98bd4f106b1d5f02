// Binary and ternary products by vpopcntd, which counts straight into 32-bit lanes.
#include "simd/bits.h"
#include "x86/intrinsics.h"

namespace tierbench {
namespace {

struct Vpopcnt {
  static constexpr const char* kName = "avx512 vpopcntdq";
  static constexpr bool kPerByte = false;

  static TIERBENCH_INLINE std::uint64_t signs(const Byte* source) {
    return _mm512_movepi8_mask(load<__m512i>(source));
  }
  static TIERBENCH_INLINE U32 select(U32 mask, U32 set, U32 clear) {
    return U32(_mm512_ternarylogic_epi32(__m512i(mask), __m512i(set), __m512i(clear), 0xca));
  }
  static TIERBENCH_INLINE U32 insert(U32 clear, U32 mask, U32 set) {
    return U32(_mm512_ternarylogic_epi32(__m512i(clear), __m512i(mask), __m512i(set), 0xb8));
  }
  static TIERBENCH_INLINE U32 add(U32 sum, U32 bits) {
    return accumulate(sum, U32(_mm512_popcnt_epi32(__m512i(bits))));
  }
};

}  // namespace

void add_avx512_popcount(ProductKernels& set) { add_bit_products<Vpopcnt>(set); }

}  // namespace tierbench
