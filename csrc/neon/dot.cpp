// Products of int8 inputs by sdot, which sums in 32 bits and never saturates.
#include "simd/bytes.h"

namespace tierbench {
namespace {

struct Sdot {
  static constexpr const char* kName = "neon sdot";
  static constexpr bool kSigned = true;
  using Sum = U32;

  // sdot takes four bytes from a single lane, so they need no broadcast. As a float they load straight into
  // it.
  static TIERBENCH_INLINE float broadcast(const Byte* source) { return load<float>(source); }

  static TIERBENCH_INLINE U32 mac(U32 sum, U32 left, U32 right) {
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(left), "w"(right));
    return sum;
  }
  static TIERBENCH_INLINE U32 mac(U32 sum, U32 left, float right) {
    asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(left), "w"(right));
    return sum;
  }
  static TIERBENCH_INLINE U32 mac(U32 sum, float left, U32 right) { return mac(sum, right, left); }
  static TIERBENCH_INLINE U32 widen(U32 sum) { return sum; }
};

}  // namespace

void add_neon_dot(ProductKernels& set) {
  set.product[kInt8] = describe<Int8Op<Sdot>>();
  add_narrow_products<Sdot>(set);
}

}  // namespace tierbench
