// Conversions between 32-bit lanes and narrower types, which every 64-bit Arm core has.
#pragma once

#include <arm_neon.h>

#include "simd/targets.h"

namespace tierbench {
namespace {

struct Extend {
  static TIERBENCH_INLINE F32 bf16(const Byte* source) {
    return F32(vshll_n_u16(load<uint16x4_t>(source), 16));
  }
  static TIERBENCH_INLINE F32 fp16(const Byte* source) {
    return F32(vcvt_f32_f16(load<float16x4_t>(source)));
  }
  static TIERBENCH_INLINE I32 bytes(const Byte* source) {
    const int8x8_t values = vreinterpret_s8_u32(vdup_n_u32(load<std::uint32_t>(source)));
    return I32(vmovl_s16(vget_low_s16(vmovl_s8(values))));
  }
  static TIERBENCH_INLINE std::uint32_t low_bytes(I32 value) {
    return U32(vqtbl1q_u8(uint8x16_t(value), uint8x16_t(0x0c080400 + U32{})))[0];
  }
  static TIERBENCH_INLINE Halves low_halves(U32 value) { return Halves(vmovn_u32(uint32x4_t(value))); }
  static TIERBENCH_INLINE Halves to_fp16(F32 value) { return Halves(vcvt_f16_f32(float32x4_t(value))); }
  static TIERBENCH_INLINE unsigned below(I32 a, I32 b) {
    return vaddvq_u32(uint32x4_t((a < b) & I32{1, 2, 4, 8}));
  }

  // Gives a function that replaces each byte of a vector by that entry of a table of 256.
  static TIERBENCH_INLINE auto translator(const Byte* table) {
    return [=](U8 bytes) __attribute__((always_inline)) {
      uint8x16_t found{};
      TIERBENCH_UNROLL
      for (int first = 0; first < 256; first += 64, bytes -= 64) {
        found = vqtbx4q_u8(found, vld1q_u8_x4(table + first), uint8x16_t(bytes));
      }
      return U8(found);
    };
  }
};

}  // namespace
}  // namespace tierbench
