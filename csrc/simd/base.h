// The products that an instruction set gets from its vector width and a few conversions alone.
#pragma once

#include "simd/lanewise.h"
#include "simd/transforms.h"

namespace tierbench {
namespace {

// The bandwidth probe: `kParts` parts of the buffer in step, with software prefetch if `kAheadBytes` is
// set.
template <int kParts, int kAheadBytes>
void read_memory(const Byte* data, Index bytes, Index repeats) {
  constexpr int kBlock = 4 * kCacheLine;
  const Index length = bytes / kParts;
  for (Index i = 0; i < repeats; ++i) {
    for (const Byte* at = data; at != data + length; at += kBlock) {
      TIERBENCH_UNROLL
      for (int stream = 0; stream < kParts; ++stream) {
        TIERBENCH_UNROLL
        for (int offset = 0; offset < kBlock; offset += kVectorBytes) {
          const Byte* source = at + stream * length + offset;
          if (kAheadBytes > 0 && offset % kCacheLine == 0) {
            prefetch_to_l2(reinterpret_cast<std::uintptr_t>(source) + kAheadBytes);
          }
          U32 value = load<U32>(source);
          obscure(value);
        }
      }
    }
    asm volatile("" ::: "memory");
  }
}

// `Extend` converts between a vector's lanes and narrower values: bf16, bytes and fp16 read them, and
// low_halves, low_bytes and to_fp16 make them. Its below(a, b) has a bit set for each lane where a < b.
template <class Extend>
struct FromFp16 {
  using Value = std::uint16_t;
  using Target = ToFp16<Extend>;
  static TIERBENCH_INLINE F32 widen(const Byte* source) { return Extend::fp16(source); }
};

template <class Extend>
void add_base(ProductKernels& set) {
  set.product[kFp32] = describe<FloatOp<FromFp32>>();
  set.product[kFp16] = describe<FloatOp<FromFp16<Extend>>>();
  set.product[kBf16] = describe<FloatOp<FromBf16<Extend>>>();
  add_lanewise<FromFp32>(set.lanewise[kFp32]);
  add_lanewise<FromFp16<Extend>>(set.lanewise[kFp16]);
  add_lanewise<FromBf16<Extend>>(set.lanewise[kBf16]);
  add_lanewise<FromInt8<Extend>>(set.lanewise[kInt8]);
  set.winograd[0] = {transform_input<TwoByThree>, transform_output<TwoByThree>};
  set.winograd[1] = {transform_input<FourByThree>, transform_output<FourByThree>};
  set.read[0] = read_memory<1, 0>;
  set.read[1] = read_memory<4, 0>;
  set.read[2] = read_memory<1, 1024>;
}

}  // namespace
}  // namespace tierbench
