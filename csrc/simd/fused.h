// The epilogue from floats to floats, applied to sums while they are still in registers.
#pragma once

#include "kernel.h"
#include "simd/registers.h"
#include "simd/targets.h"

namespace tierbench {
namespace {

// What stands in for a scale or a bias that an epilogue lacks.
constexpr F32 kOneVectors[kMaxTileVectors] = {1 + F32{}, 1 + F32{}, 1 + F32{}, 1 + F32{}};
constexpr F32 kZeroVectors[kMaxTileVectors] = {};

// Stores a block of float sums, `column` outputs from where `fused` starts. Row r lies start(r) bytes into
// the output and the residual. Left to itself, GCC would work out every address ahead, and spill the sums for
// room.
template <class Target = ToFp32, int kRows, int kVectors, class Start>
TIERBENCH_INLINE void store_fused(const Fused& fused, F32 (&sums)[kRows][kVectors], Byte* out, Start start,
                                  int column = 0) {
  const auto write = [&](auto addend) __attribute__((always_inline)) {
    hand_over(sums);
    Byte* rows[kRows];
    TIERBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      rows[r] = hidden(out + start(r) + Target::kBytes * column);
    }
    const F32 low = splat(fused.low);
    const F32 high = splat(fused.high);
    const auto* scales =
        hidden(fused.scale ? fused.scale + column : reinterpret_cast<const float*>(kOneVectors));
    const auto* biases =
        hidden(fused.bias ? fused.bias + column : reinterpret_cast<const float*>(kZeroVectors));
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 scale = load<F32>(scales + v * kLanes);
      const F32 bias = load<F32>(biases + v * kLanes);
      TIERBENCH_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Byte* target = rows[r] + Target::kBytes * v * kLanes;
        store(target, Target::narrow(clip(sums[r][v] * scale + bias + addend(target), low, high)));
        order_loads();
      }
    }
  };
  if (!fused.residual) return write([](Byte*) { return -F32{}; });  // adding -0.0 compiles to nothing
  const std::uintptr_t apart = std::uintptr_t(fused.residual) - std::uintptr_t(out);
  write([&](Byte* target) {
    return Target::read(reinterpret_cast<const Byte*>(std::uintptr_t(target) + apart));
  });
}

}  // namespace
}  // namespace tierbench
