// AVX-512 BF16: Cooper Lake, Sapphire Rapids, Zen 4 and later. vdpbf16ps adds two products to each fp32 sum.
#include "avx512/bf16.h"

#include "simd/describe.h"

namespace tierbench {
namespace {

// A pair is the unit of staging, so an odd last channel is paired with zero and never with a neighbour's NaN.
struct Bf16PairsOp : OpDefaults {
  using Weight = std::uint16_t;
  using Sum = F32;
  using Result = F32;
  using Target = ConvertToBf16;
  static constexpr const char* kName = "avx512 vdpbf16ps";
  static constexpr int kDepth = 2;
  static constexpr int kUnitValues = 2;
  static constexpr int kUnitBytes = 4;
  static constexpr int kChunkValues = 2 * kLanes;
  static constexpr bool kStageCopies = true;

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    store(target, load<U32>(source));
  }
  static constexpr auto stage = stage_chunks<Bf16PairsOp, Weight>;
  static void encode(const Weight (&block)[kDepth][kLanes], Byte* target) {
    for (int column = 0; column < kLanes; ++column) {
      store(target + 4 * column, block[0][column] | std::uint32_t{block[1][column]} << 16);
    }
  }
  static TIERBENCH_INLINE U32 input(const Byte* step, int) { return splat_word(step); }
  static TIERBENCH_INLINE U32 weights(const Byte* step, int) { return load<U32>(step); }
  static TIERBENCH_INLINE F32 mac(F32 sum, U32 input, U32 weights) {
#ifdef TIERBENCH_SIMDE  // which lacks it; Intel's manual adds the upper halves' product first
    sum += F32(input & 0xffff0000) * F32(weights & 0xffff0000);
    sum += F32(input << 16) * F32(weights << 16);
#else
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weights));
#endif
    return sum;
  }
};

}  // namespace

void add_avx512_bf16(ProductKernels& set) {
  // On Intel's cores vdpbf16ps is no faster than widening to fp32, so that is probed too, unless AMX is.
  const MicroKernel& widened = set.product[kBf16];
  if (!set.second_probe[kBf16].name) set.second_probe[kBf16] = {widened.name, widened.peak};
  set.product[kBf16] = describe<Bf16PairsOp>();
}

}  // namespace tierbench
