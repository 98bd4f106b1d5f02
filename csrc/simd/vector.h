// Vector types of the width that the build gives this translation unit, in GCC's and Clang's extensions.
//
// Everything under simd/ and x86/ sits in an unnamed namespace and avoids the standard library's inline
// functions, so that no code compiled for one instruction set can be linked into another's path.
#pragma once

#include "types.h"

// Unrolled and inlined, emulated vectors or a sanitizer's checks take many minutes to compile.
#if defined(TIERBENCH_SIMDE) || defined(__SANITIZE_ADDRESS__)
#define TIERBENCH_INLINE inline
#define TIERBENCH_UNROLL
#else
#define TIERBENCH_INLINE inline __attribute__((always_inline))
#define TIERBENCH_UNROLL _Pragma("GCC unroll 32")
#endif

namespace tierbench {
namespace {

constexpr int kVectorBytes = TIERBENCH_VECTOR_BYTES;
constexpr int kRegisters = TIERBENCH_REGISTERS;
constexpr int kLanes = kVectorBytes / 4;

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, kCount>::Type;

using F32 = Vector<float>;
using I32 = Vector<std::int32_t>;
using U32 = Vector<std::uint32_t>;  // for sums, which may wrap on their way to a result that fits
using U16 = Vector<std::uint16_t>;
using U8 = Vector<Byte>;

// GCC takes a memcpy of a vector for a load of one wide integer, and may then convert that through the stack.
template <class V>
TIERBENCH_INLINE V load(const void* source) {
  struct __attribute__((packed, may_alias)) Unaligned {
    V value;
  };
  return static_cast<const Unaligned*>(source)->value;
}

template <class V>
TIERBENCH_INLINE void store(void* target, V value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// AVX-512 can mask a load or a store byte by byte. The sanitizer does not see into assembly, so its builds
// keep the plain code.
#if defined(__AVX512BW__) && defined(__AVX512VL__) && !defined(__SANITIZE_ADDRESS__)
#define TIERBENCH_BYTE_MASKS
#endif

// The first `bytes` of a vector, where the rest would lie past the end of an array.
template <class V>
TIERBENCH_INLINE V load_first(const void* source, Index bytes) {
  if (bytes >= Index{sizeof(V)}) return load<V>(source);
  V value{};
#ifdef TIERBENCH_BYTE_MASKS
  if constexpr (sizeof(V) >= 16) {
    const std::uint64_t mask = (std::uint64_t{1} << bytes) - 1;
    asm volatile("vmovdqu8 (%1), %0%{%2%}%{z%}" : "=v"(value) : "r"(source), "Yk"(mask) : "memory");
    return value;
  }
#endif
  __builtin_memcpy(&value, source, bytes);
  return value;
}

template <class V>
TIERBENCH_INLINE void store_first(void* target, V value, Index bytes) {
  if (bytes >= Index{sizeof(V)}) return store(target, value);
#ifdef TIERBENCH_BYTE_MASKS
  if constexpr (sizeof(V) >= 16) {
    const std::uint64_t mask = (std::uint64_t{1} << bytes) - 1;
    asm volatile("vmovdqu8 %0, (%1)%{%2%}" : : "v"(value), "r"(target), "Yk"(mask) : "memory");
    return;
  }
#endif
  Byte source[sizeof(V)];
  store(source, value);
  Index done = 0;
  TIERBENCH_UNROLL
  for (Index piece = sizeof(V) / 2; piece > 0; piece /= 2) {
    if (!(bytes & piece)) continue;
    __builtin_memcpy(static_cast<Byte*>(target) + done, source + done, piece);
    done += piece;
  }
}

// Subtracting zero, unlike adding it, changes no float, so the compiler drops it.
TIERBENCH_INLINE F32 splat(float value) { return value - F32{}; }
TIERBENCH_INLINE U32 splat_word(const Byte* source) { return load<std::uint32_t>(source) + U32{}; }

TIERBENCH_INLINE F32 magnitude(F32 value) { return F32(U32(value) & 0x7fffffff); }

// A NaN fails both comparisons, and so stays a NaN.
TIERBENCH_INLINE F32 clip(F32 value, F32 low, F32 high) {
  value = low > value ? low : value;
  return high < value ? high : value;
}

// The address is an integer because it may lie past the end of an array.
TIERBENCH_INLINE void prefetch_to_l2(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

TIERBENCH_INLINE Index least(Index a, Index b) { return a < b ? a : b; }

}  // namespace
}  // namespace tierbench
