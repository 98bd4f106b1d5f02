// What the hot loops use in place of leaving their registers to the compiler.
//
// A full tile fills the register file, so one value too many puts a store and a load into every step. A
// compiler gets there by loading early, keeping a constant, moving a sum, or making room for the code after
// the loop. Each of those choices is taken away here. benchmarks/hot_loops.py checks the result.
#pragma once

#include <type_traits>

#include "simd/vector.h"

#if defined(__SSE2__) && !defined(TIERBENCH_SIMDE)
#define TIERBENCH_REGISTER "v"
#elif defined(__aarch64__) && !defined(TIERBENCH_SIMDE)
#define TIERBENCH_REGISTER "w"
#endif
#if (defined(TIERBENCH_AVX2) || defined(TIERBENCH_AVX512)) && !defined(TIERBENCH_SIMDE)
#define TIERBENCH_X86_ASSEMBLY
#endif

namespace tierbench {
namespace {

// Has a value computed here and now, in a register.
template <class V>
TIERBENCH_INLINE V pinned(V value) {
#ifdef TIERBENCH_REGISTER
  asm volatile("" : "+" TIERBENCH_REGISTER(value));
#endif
  return value;
}

// Makes the compiler assume that a value was read and changed, so that a probe's work can't be hoisted.
template <class V>
TIERBENCH_INLINE void obscure(V& value) {
#ifdef TIERBENCH_REGISTER
  value = pinned(value);
#else
  asm volatile("" : "+m"(value));
#endif
}

// Hides how an index or pointer came about, or each address made from it may get a register of its own.
template <class T>
TIERBENCH_INLINE T hidden(T scalar) {
  asm volatile("" : "+r"(scalar));
  return scalar;
}

// No load moves across this, and none after it reuses one before it.
TIERBENCH_INLINE void order_loads() { asm volatile("" ::: "memory"); }

// Marked as used, it might be written by unseen code, so the compiler cannot take it for a constant.
template <std::uint32_t kWord>
__attribute__((used)) U32 stored_constant = kWord + U32{};

// A word in every lane. Of 16 registers none is free to keep it, so there it lasts only until order_loads.
template <std::uint32_t kWord>
TIERBENCH_INLINE U32 constant() {
  return kRegisters > 16 ? kWord + U32{} : stored_constant<kWord>;
}

// Ends a sum's life as its loop ends, and gives what follows a new value in the same register. The loop's
// registers are then allocated as in a function of its own, whatever the epilogue needs, and at no cost.
template <class V>
TIERBENCH_INLINE void hand_over([[maybe_unused]] V& sum) {
#ifdef TIERBENCH_REGISTER
  V result;
  asm volatile("" : "=" TIERBENCH_REGISTER(result) : "0"(sum) : "memory");
  sum = result;
#endif
}

template <class V, int kCount>
TIERBENCH_INLINE void hand_over(V (&sums)[kCount]) {
  TIERBENCH_UNROLL
  for (int i = 0; i < kCount; ++i) {
    hand_over(sums[i]);
  }
}

// Every instruction that writes a sum is in assembly, which keeps it in a register and in its turn. Only
// the portable kernels, and test builds that emulate their vectors, have the compiler's own arithmetic.
// With AVX2, GCC copies sums that are tied to one register. Elsewhere, a sum that is free to move spills.
#if defined(TIERBENCH_X86_ASSEMBLY) && defined(TIERBENCH_AVX2) && !defined(__clang__)
#define TIERBENCH_ADD(x86, arm) asm volatile("vpadd" x86 " %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(addend))
#elif defined(TIERBENCH_X86_ASSEMBLY)
#define TIERBENCH_ADD(x86, arm) asm volatile("vpadd" x86 " %1, %0, %0" : "+v"(sum) : "v"(addend))
#elif defined(TIERBENCH_NEON)
#define TIERBENCH_ADD(x86, arm) asm volatile("add %0." arm ", %0." arm ", %1." arm : "+w"(sum) : "w"(addend))
#else
#define TIERBENCH_ADD(x86, arm) sum = pinned(sum + addend)
#endif

template <class V>
TIERBENCH_INLINE V accumulate(V sum, V addend) {
  if constexpr (std::is_same_v<V, U8>) {
    TIERBENCH_ADD("b", "16b");
  } else if constexpr (std::is_same_v<V, U16>) {
    TIERBENCH_ADD("w", "8h");
  } else {
    static_assert(std::is_same_v<V, U32>);
    TIERBENCH_ADD("d", "4s");
  }
  return sum;
}

TIERBENCH_INLINE F32 multiply_add(F32 sum, F32 input, F32 weights) {
#if defined(TIERBENCH_X86_ASSEMBLY)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weights));
#elif defined(TIERBENCH_NEON)
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(input), "w"(weights));
#else
  sum = pinned(sum + input * weights);
#endif
  return sum;
}

// One input for every lane. NEON multiplies by a single lane, and a broadcast would take a multiplier's turn.
#ifdef TIERBENCH_NEON
TIERBENCH_INLINE float broadcast(float input) { return input; }

TIERBENCH_INLINE F32 multiply_add(F32 sum, float input, F32 weights) {
  asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(input), "w"(weights));
  return sum;
}
#else
TIERBENCH_INLINE F32 broadcast(float input) { return splat(input); }
#endif

}  // namespace
}  // namespace tierbench
