// Products of bf16 by bfmmla and bfdot. They sum in fp32, but round to odd and take subnormal values for
// zero.
#include "neon/extend.h"
#include "neon/pairs.h"

namespace tierbench {
namespace {

struct BfmmlaOp : PairsOp<std::uint16_t> {
  using Sum = F32;
  using Result = F32;
  using Target = ToBf16<Extend>;
  static constexpr const char* kName = "neon bfmmla";
  static constexpr const char* kDotName = "neon bfdot";

  static TIERBENCH_INLINE F32 multiply(F32 sum, U8 columns, U8 rows) {
    asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(columns), "w"(rows));
    return sum;
  }
  static TIERBENCH_INLINE F32 dot(F32 sum, U8 columns, U8 row) {
    asm volatile("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(columns), "w"(row));
    return sum;
  }
};

}  // namespace

void add_neon_bf16(ProductKernels& set) { add_pairs<BfmmlaOp>(set, kBf16); }

}  // namespace tierbench
