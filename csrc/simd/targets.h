// The types in which an epilogue stores a vector of fp32 values.
//
// A Target has the kOutput that names it and the kBytes of a value, and narrow(values) gives what is stored.
// read(source) widens a vector of the floats that go with it, such as a residual, of kFloatBytes each.
#pragma once

#include "simd/vector.h"

namespace tierbench {
namespace {

using Halves = Vector<std::uint16_t, kLanes>;

// Next to 1.5 x 2^23 floats are whole numbers, so adding this rounds half to even into the low bits.
constexpr float kRounder = 12582912.0f;

// These two round half to even into the low half of each lane, where no instruction does. A NaN stays one.
TIERBENCH_INLINE U32 round_to_bf16(F32 value) {
  const U32 upper = U32(value) >> 16;
  return value == value ? (U32(value) + 0x7fff + (upper & 1)) >> 16 : upper | 0x40;
}

TIERBENCH_INLINE U32 round_to_fp16(F32 value) {
  const I32 magnitude = I32(value) & 0x7fffffff;
  // Next to 0.5 floats are 2^-24 apart, as fp16's subnormals are.
  const I32 subnormal = I32(F32(magnitude) + 0.5f) - 0x3f000000;
  // The exponent's bias goes from 127 to 15.
  const I32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const I32 special = 0x7c00 | ((magnitude > 0x7f800000) & 0x200);
  const I32 bits = magnitude < (113 << 23) ? subnormal : (magnitude < (143 << 23) ? normal : special);
  return U32(bits) | (U32(value) >> 16 & 0x8000);
}

struct ToFp32 {
  static constexpr Output kOutput = Output::kFloat;
  static constexpr int kBytes = 4;
  static constexpr int kFloatBytes = 4;
  static TIERBENCH_INLINE F32 read(const Byte* source) { return load<F32>(source); }
  static TIERBENCH_INLINE F32 narrow(F32 value) { return value; }
};

// `Extend` gives fp16(source), to_fp16(values), bf16(source), low_halves(lanes) and low_bytes(lanes).
template <class Extend>
struct ToFp16 {
  static constexpr Output kOutput = Output::kFp16;
  static constexpr int kBytes = 2;
  static constexpr int kFloatBytes = 2;
  static TIERBENCH_INLINE F32 read(const Byte* source) { return Extend::fp16(source); }
  static TIERBENCH_INLINE Halves narrow(F32 value) { return Extend::to_fp16(value); }
};

template <class Extend>
struct ToBf16 {
  static constexpr Output kOutput = Output::kBf16;
  static constexpr int kBytes = 2;
  static constexpr int kFloatBytes = 2;
  static TIERBENCH_INLINE F32 read(const Byte* source) { return Extend::bf16(source); }
  static TIERBENCH_INLINE Halves narrow(F32 value) { return Extend::low_halves(round_to_bf16(value)); }
};

// The values are already within the type's range.
template <Output kInteger, class Extend>
struct ToBytes : ToFp32 {
  static constexpr Output kOutput = kInteger;
  static constexpr int kBytes = 1;
  using Intrinsics = Extend;
  static constexpr auto below = Extend::below;
  static TIERBENCH_INLINE auto narrow(F32 value) {
    return Extend::low_bytes(kOutput == Output::kBinary ? (value < 0) | 1 : I32(value + kRounder));
  }
};

// Reads only the first `count` floats, where the rest would lie past the end of an array.
template <class Target>
TIERBENCH_INLINE F32 read_first(const Byte* source, Index count) {
  if (count == kLanes) return Target::read(source);
  const auto last =
      load_first<Vector<Byte, kLanes * Target::kFloatBytes>>(source, count * Target::kFloatBytes);
  return Target::read(reinterpret_cast<const Byte*>(&last));
}

}  // namespace
}  // namespace tierbench
