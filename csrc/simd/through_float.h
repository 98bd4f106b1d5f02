// int8 inputs times 8-, 4- or 2-bit weights in fp32, for processors with no byte dot product.
#pragma once

#include "simd/floats.h"

namespace tierbench {
namespace {

template <class Extend, int kBits>
struct ThroughFloatOp : FloatInputs<FromInt8<Extend>> {
  using Weight = std::int8_t;
  using Sum = F32;
  static constexpr const char* kName = TIERBENCH_ISA " fma, widened to fp32";
  static constexpr int kFields = 32 / kBits;
  static constexpr int kDepth = kFields;
  static constexpr int kFlushSteps = 1024 / kFields;  // 1024 products of 2^14 are exact in fp32

  static void encode(const Weight (&block)[kDepth][kLanes], Byte* target) {
    for (int column = 0; column < kLanes; ++column) {
      std::uint32_t word = 0;
      for (int k = 0; k < kDepth; ++k) {
        word |= std::uint32_t(block[k][column] & ((1 << kBits) - 1)) << (k * kBits);
      }
      store(target + 4 * column, word);
    }
  }
  static TIERBENCH_INLINE F32 weights(const Byte* step, int field) {
    return __builtin_convertvector(I32(load<U32>(step) << (32 - kBits * (field + 1))) >> (32 - kBits), F32);
  }
  static TIERBENCH_INLINE void widen(F32 sum, U32 (&wide)[1]) {
    wide[0] = U32(__builtin_convertvector(sum, I32));
  }
};

template <class Extend>
void add_products_through_float(ProductKernels& set) {
  set.product[kInt8] = describe<ThroughFloatOp<Extend, 8>>();
  set.product[kInt4Int8] = describe<ThroughFloatOp<Extend, 4>>();
  set.product[kTernaryInt8] = describe<ThroughFloatOp<Extend, 2>>();
}

}  // namespace
}  // namespace tierbench
