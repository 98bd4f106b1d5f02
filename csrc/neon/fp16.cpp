// The fp16 roof of a core that has fp16 arithmetic.
//
// An fmla of eight fp16 lanes issues as often as one of four fp32 lanes, so sums in fp16 have twice the peak
// of sums in fp32. Our kernels must sum in fp32, but libraries need not, and nothing may beat a bound.
#include "simd/tile.h"

namespace tierbench {
namespace {

struct Fp16SumsProbe : OpDefaults {
  using Sum = U16;
  static constexpr int kColumns = 2 * kLanes;
  static constexpr int kDepth = 1;

  static TIERBENCH_INLINE U16 input(const Byte* step, int) { return load<U16>(step + kVectorBytes); }
  static TIERBENCH_INLINE U16 weights(const Byte* step, int) { return load<U16>(step); }
  // Every product is under 1, so a sum stops growing by 2048 and never overflows.
  static TIERBENCH_INLINE U16 mac(U16 sum, U16 input, U16 weights) {
    asm volatile("fmla %0.8h, %1.8h, %2.8h" : "+w"(sum) : "w"(input), "w"(weights));
    return sum;
  }
};

}  // namespace

void add_neon_fp16(ProductKernels& set) {
  set.second_probe[kFp16] = {"neon fmla, fp16 sums", peak<Fp16SumsProbe>};
}

}  // namespace tierbench
