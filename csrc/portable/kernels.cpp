// Kernels for any little-endian processor, in 128-bit vectors that the compiler lowers as best it can.
#include "simd/base.h"
#include "simd/bits.h"
#include "simd/through_float.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed layouts assume little-endian words");

namespace tierbench {
namespace {

struct Extend {
  static TIERBENCH_INLINE U32 halves(const Byte* source) {
    return __builtin_convertvector(load<Vector<std::uint16_t, kLanes>>(source), U32);
  }
  static TIERBENCH_INLINE F32 bf16(const Byte* source) { return F32(halves(source) << 16); }
  static TIERBENCH_INLINE I32 bytes(const Byte* source) {
    return __builtin_convertvector(load<Vector<std::int8_t, kLanes>>(source), I32);
  }
  static TIERBENCH_INLINE auto low_bytes(I32 value) {
    return __builtin_convertvector(value, Vector<Byte, kLanes>);
  }
  static TIERBENCH_INLINE Halves low_halves(U32 value) { return __builtin_convertvector(value, Halves); }
  static TIERBENCH_INLINE Halves to_fp16(F32 value) { return low_halves(round_to_fp16(value)); }
  static TIERBENCH_INLINE unsigned below(I32 a, I32 b) {
    const I32 bits = (a < b) & I32{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
  }

  static TIERBENCH_INLINE F32 fp16(const Byte* source) {
    const U32 half = halves(source);
    const I32 magnitude = I32(half & 0x7fff);
    const I32 normal = (magnitude << 13) + (112 << 23);  // the exponent's bias goes from 15 to 127
    const I32 special = normal | 0x7f800000;
    const I32 subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
    const I32 bits = magnitude < 0x0400 ? subnormal : (magnitude < 0x7c00 ? normal : special);
    return F32(U32(bits) | (half & 0x8000) << 16);
  }
};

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

void add_portable(KernelSet& set) {
  add_base<Extend>(set);
  add_products_through_float<Extend>(set);
  add_bit_products<ShiftAndMask>(set);
}

}  // namespace tierbench
