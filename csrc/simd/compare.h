// Integer thresholds: a norm and a binary or ternary quantizer in one comparison per level.
#pragma once

#include "pass_kernels.h"
#include "simd/vector.h"

namespace tierbench {
namespace {

template <class Extend, int kLevels>
void compare_plain(const Compare job) {
  for (int first = 0; first < job.columns; first += kLanes) {
    const Index count = least(kLanes, job.columns - first);
    const I32 low = load_first<I32>(job.thresholds + first, 4 * count);
    const I32 high = load_first<I32>(job.thresholds + (kLevels - 1) * job.row_length + first, 4 * count);
    for (int r = 0; r < job.rows; ++r) {
      const I32 sums = load<I32>(job.sums + r * job.sums_stride + 4 * first);
      const I32 value = (sums < low) + (sums < high) + 1;  // a true comparison is -1
      store_first(job.out + job.first + job.out_rows[r] * job.row_length + first, Extend::low_bytes(value),
                  count);
    }
  }
}

// kColumns at a time, which lie within one word.
template <class Extend, int kColumns>
TIERBENCH_INLINE void compare_packed(const Compare job, int first) {
  constexpr int kVectors = kColumns / kLanes;
  for (int level = 0; level < job.levels; ++level) {
    I32 thresholds[kVectors];
    TIERBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      thresholds[v] = load<I32>(job.thresholds + level * job.row_length + first + v * kLanes);
    }
    const std::size_t at = job.first + first;
    Byte* out = job.out + 4 * (at / 32 * job.levels + level) + at % 32 / 8;
    const Index row_bytes = job.row_length / 8 * job.levels;
    for (int r = 0; r < job.rows; ++r) {
      std::uint32_t bits = 0;
      TIERBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const I32 sums = load<I32>(job.sums + r * job.sums_stride + 4 * (first + v * kLanes));
        bits |= Extend::below(sums, thresholds[v]) << v * kLanes;
      }
      __builtin_memcpy(out + job.out_rows[r] * row_bytes, &bits, kColumns / 8);
    }
  }
}

template <class Extend>
void compare(const Compare& job) {
  if (!job.packed) return job.levels == 1 ? compare_plain<Extend, 1>(job) : compare_plain<Extend, 2>(job);
  int first = 0;
  for (; first + 32 <= job.columns; first += 32) {
    compare_packed<Extend, 32>(job, first);
  }
  for (; first + 16 <= job.columns; first += 16) {
    compare_packed<Extend, 16>(job, first);
  }
  if constexpr (kLanes <= 8) {
    if (first < job.columns) compare_packed<Extend, 8>(job, first);
  }
}

}  // namespace
}  // namespace tierbench
