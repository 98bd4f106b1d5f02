// Kernels for any little-endian processor, in 128-bit vectors that the compiler lowers as best it can.
#include "portable/extend.h"
#include "simd/base.h"
#include "simd/bits.h"
#include "simd/through_float.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed layouts assume little-endian words");

namespace tierbench {
namespace {

struct ShiftAndMask {
  static constexpr const char* kName = "portable bit count";
  static constexpr bool kPerByte = true;

  static TIERBENCH_INLINE std::uint64_t signs(const Byte* source) {
    std::uint64_t bits = 0;
    for (int i = 0; i < 64; i += 8) {
      // The product lines the eight sign bits up in its top byte.
      bits |= (load<std::uint64_t>(source + i) & 0x8080808080808080) * 0x0002040810204081 >> 56 << i;
    }
    return bits;
  }
  static TIERBENCH_INLINE U32 select(U32 mask, U32 set, U32 clear) { return (mask & set) | (~mask & clear); }
  static TIERBENCH_INLINE U32 insert(U32 clear, U32 mask, U32 set) { return select(mask, set, clear); }
  static TIERBENCH_INLINE U32 add(U32 sum, U32 bits) {
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return accumulate(sum, (bits + (bits >> 4)) & 0x0f0f0f0f);
  }
  static TIERBENCH_INLINE U32 widen(U32 sum) {
    sum = (sum & 0x00ff00ff) + (sum >> 8 & 0x00ff00ff);
    return (sum & 0xffff) + (sum >> 16);
  }
};

}  // namespace

void add_portable(ProductKernels& set) {
  add_base<Extend>(set);
  add_products_through_float<Extend>(set);
  add_bit_products<ShiftAndMask>(set);
}

}  // namespace tierbench
