// Products in fp32. Half-width weights stay half-width in memory, and are widened as they are loaded.
#pragma once

#include "simd/describe.h"

namespace tierbench {
namespace {

// A Source names a host type, and widens a vector's worth of it to fp32. A float one has the Target
// that stores the same type.
struct FromFp32 {
  using Value = float;
  using Target = ToFp32;
  static TIERBENCH_INLINE F32 widen(const Byte* source) { return load<F32>(source); }
};

// `Extend` gives bf16(source) and bytes(source), which widen one value to each lane.
template <class Extend>
struct FromBf16 {
  using Value = std::uint16_t;
  using Target = ToBf16<Extend>;
  static TIERBENCH_INLINE F32 widen(const Byte* source) { return Extend::bf16(source); }
};

template <class Extend>
struct FromInt8 {
  using Value = std::int8_t;
  static TIERBENCH_INLINE F32 widen(const Byte* source) {
    return __builtin_convertvector(Extend::bytes(source), F32);
  }
};

template <class Source>
struct FloatInputs : OpDefaults {
  static constexpr int kUnitBytes = 4;
  static constexpr int kChunkValues = kLanes;
  static constexpr bool kStageCopies = sizeof(typename Source::Value) == 4;

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    store(target, Source::widen(source));
  }
  static constexpr auto stage = stage_chunks<FloatInputs, typename Source::Value>;
  using Input = decltype(broadcast(0));
  static TIERBENCH_INLINE Input input(const Byte* step, int field) {
    return broadcast(load<float>(step + 4 * field));
  }
  static TIERBENCH_INLINE F32 mac(F32 sum, Input input, F32 weights) {
    return multiply_add(sum, input, weights);
  }
};

template <class Source>
struct FloatOp : FloatInputs<Source> {
  using Weight = typename Source::Value;
  using Sum = F32;
  using Result = F32;
  using Target = typename Source::Target;
  static constexpr const char* kName =
      sizeof(Weight) == 4 ? TIERBENCH_ISA " fma" : TIERBENCH_ISA " fma, widened to fp32";
  static constexpr int kDepth = 1;
  static constexpr int kWeightBytes = kLanes * sizeof(Weight);

  static void encode(const Weight (&block)[1][kLanes], Byte* target) {
    __builtin_memcpy(target, block, sizeof block);
  }
  static TIERBENCH_INLINE F32 weights(const Byte* step, int) { return Source::widen(step); }
};

}  // namespace
}  // namespace tierbench
