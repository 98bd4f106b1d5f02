// Products of int8 inputs by smmla and usmmla, which do twice the work of sdot and never saturate.
#include "neon/pairs.h"

namespace tierbench {
namespace {

struct SmmlaOp : PairsOp<std::int8_t> {
  static constexpr const char* kName = "neon smmla";
  static constexpr const char* kDotName = "neon sdot";

  static TIERBENCH_INLINE U32 multiply(U32 sum, U8 columns, U8 rows) {
    asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(columns), "w"(rows));
    return sum;
  }
  static TIERBENCH_INLINE U32 dot(U32 sum, U8 columns, U8 row) {
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(columns), "w"(row));
    return sum;
  }
};

// 4-bit or ternary weights. A bias makes them unsigned, and each row's offset takes it back.
template <int kBits, int kBias>
struct UsmmlaOp : PairsOp<std::int8_t, kBits, kBias> {
  static constexpr const char* kName = "neon usmmla";
  static constexpr const char* kDotName = "neon usdot";

  static TIERBENCH_INLINE U32 multiply(U32 sum, U8 columns, U8 rows) {
    asm volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(columns), "w"(rows));
    return sum;
  }
  static TIERBENCH_INLINE U32 dot(U32 sum, U8 columns, U8 row) {
    asm volatile("usdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(columns), "w"(row));
    return sum;
  }

  static std::int32_t row_offset(const Byte* row, const Run* run, const Run* runs_end) {
    const U8 bias = Byte{kBias} + U8{};
    U32 sums{};
    for (; run != runs_end; ++run) {
      const Byte* at = row + run->offset;
      const Byte* end = at + run->steps * kPairStepBytes;
      for (; end - at >= kVectorBytes; at += kVectorBytes) {
        sums = dot(sums, bias, load<U8>(at));
      }
      if (at != end) sums = dot(sums, bias, load_step(at));
    }
    return -vaddvq_u32(uint32x4_t(sums));
  }
};

}  // namespace

void add_neon_i8mm(ProductKernels& set) {
  add_pairs<SmmlaOp>(set, kInt8);
  add_pairs<UsmmlaOp<4, 8>>(set, kInt4Int8);
  add_pairs<UsmmlaOp<2, 1>>(set, kTernaryInt8);
}

}  // namespace tierbench
