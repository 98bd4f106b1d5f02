// Products of fp16 by fmlal, which sums in fp32. It has fp32's rate, and spares the conversion of both
// operands.
#include "neon/extend.h"
#include "simd/describe.h"

namespace tierbench {
namespace {

#ifdef __clang__  // whose "x" takes only a whole vector
using Input = Vector<__fp16>;
#else
using Input = __fp16;
#endif

struct FmlalOp : OpDefaults {
  using Weight = std::uint16_t;
  using Weights = Vector<Weight, kLanes>;
  using Sum = F32;
  using Result = F32;
  using Target = ToFp16<Extend>;
  static constexpr const char* kName = "neon fmlal";
  static constexpr int kDepth = 1;
  static constexpr int kWeightBytes = sizeof(Weights);
  static constexpr int kUnitBytes = sizeof(Weight);
  static constexpr int kChunkValues = kVectorBytes / sizeof(Weight);
  static constexpr bool kStageCopies = true;

  static TIERBENCH_INLINE void stage_chunk(const Byte* source, Byte* target) {
    store(target, load<U8>(source));
  }
  static constexpr auto stage = stage_chunks<FmlalOp, Weight>;
  static void encode(const Weight (&block)[1][kLanes], Byte* target) {
    __builtin_memcpy(target, block, sizeof block);
  }
  static TIERBENCH_INLINE Input input(const Byte* step, int) { return Input{load<__fp16>(step)}; }
  static TIERBENCH_INLINE Weights weights(const Byte* step, int) { return load<Weights>(step); }
  // Only the first 16 registers can give a 16-bit lane, and "x" asks for one of those.
  static TIERBENCH_INLINE F32 mac(F32 sum, Input input, Weights weights) {
    asm volatile("fmlal %0.4s, %1.4h, %2.h[0]" : "+w"(sum) : "w"(weights), "x"(input));
    return sum;
  }
};

}  // namespace

void add_neon_fmlal(ProductKernels& set) { set.product[kFp16] = describe<FmlalOp>(); }

}  // namespace tierbench
