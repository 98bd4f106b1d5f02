// NEON as every 64-bit Arm core has it. Without sdot, int8 inputs go through fp32.
#include <arm_neon.h>

#include "neon/extend.h"
#include "simd/base.h"
#include "simd/bits.h"
#include "simd/through_float.h"

namespace tierbench {
namespace {

struct Cnt {
  static constexpr const char* kName = "neon cnt";
  static constexpr bool kPerByte = true;

  static TIERBENCH_INLINE std::uint64_t signs(const Byte* source) {
    const uint8x16_t places = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    const auto bits = [&](int i) { return vandq_u8(vcltzq_s8(load<int8x16_t>(source + 16 * i)), places); };
    const uint8x16_t nibbles = vpaddq_u8(vpaddq_u8(bits(0), bits(1)), vpaddq_u8(bits(2), bits(3)));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(nibbles, nibbles)), 0);
  }
  static TIERBENCH_INLINE U32 select(U32 mask, U32 set, U32 clear) {
    asm("bsl %0.16b, %1.16b, %2.16b" : "+w"(mask) : "w"(set), "w"(clear));
    return mask;
  }
  static TIERBENCH_INLINE U32 insert(U32 clear, U32 mask, U32 set) {
    asm("bit %0.16b, %1.16b, %2.16b" : "+w"(clear) : "w"(set), "w"(mask));
    return clear;
  }
  static TIERBENCH_INLINE U32 add(U32 sum, U32 bits) {
    return accumulate(sum, U32(vcntq_u8(uint8x16_t(bits))));
  }
  static TIERBENCH_INLINE U32 widen(U32 sum) { return U32(vpaddlq_u16(vpaddlq_u8(uint8x16_t(sum)))); }
};

}  // namespace

void add_neon(ProductKernels& set) {
  add_base<Extend>(set);
  add_products_through_float<Extend>(set);
  add_bit_products<Cnt>(set);
}

}  // namespace tierbench
