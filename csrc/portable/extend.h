// Conversions between 32-bit lanes and narrower types, in plain C++.
#pragma once

#include "simd/targets.h"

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

  // Gives a function that replaces each byte of a vector by that entry of a table of 256.
  static TIERBENCH_INLINE auto translator(const Byte* table) {
    return [=](U8 bytes) {
      for (int i = 0; i < kVectorBytes; ++i) {
        bytes[i] = table[bytes[i]];
      }
      return bytes;
    };
  }
};

}  // namespace
}  // namespace tierbench
