// Winograd's input and output transforms, a vector of channels at a time. winograd.cpp has the weights'.
#pragma once

#include "kernel.h"
#include "simd/vector.h"

namespace tierbench {
namespace {

// Points 0, 1, -1 and infinity.
struct TwoByThree {
  static constexpr int kSize = 2;
  static TIERBENCH_INLINE void input(const F32 (&d)[4], F32 (&t)[4]) {
    t[0] = d[0] - d[2];
    t[1] = d[2] + d[1];
    t[2] = d[2] - d[1];
    t[3] = d[3] - d[1];
  }
  static TIERBENCH_INLINE void output(const F32 (&m)[4], F32 (&y)[2]) {
    y[0] = m[0] + m[1] + m[2];
    y[1] = m[1] - m[2] + m[3];
  }
};

// Points 0, a, -a, b, -b and infinity.
struct FourByThree {
  static constexpr int kSize = 4;
  static constexpr float a = kWinogradNear;
  static constexpr float b = kWinogradFar;
  static TIERBENCH_INLINE void input(const F32 (&d)[6], F32 (&t)[6]) {
    const F32 even_a = d[4] - b * b * d[2];
    const F32 odd_a = d[3] - b * b * d[1];
    const F32 even_b = d[4] - a * a * d[2];
    const F32 odd_b = d[3] - a * a * d[1];
    t[0] = even_a - a * a * (d[2] - b * b * d[0]);
    t[1] = even_a + a * odd_a;
    t[2] = even_a - a * odd_a;
    t[3] = even_b + b * odd_b;
    t[4] = even_b - b * odd_b;
    t[5] = d[5] - b * b * d[3] - a * a * odd_a;
  }
  static TIERBENCH_INLINE void output(const F32 (&m)[6], F32 (&y)[4]) {
    const F32 even_a = m[1] + m[2];
    const F32 odd_a = m[1] - m[2];
    const F32 even_b = m[3] + m[4];
    const F32 odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = a * a * even_a + b * b * even_b;
    y[3] = m[5] + a * a * a * odd_a + b * b * b * odd_b;
  }
};

// Applies a 1-D transform from kIn values to kOut down the columns, and then along the rows.
template <int kIn, int kOut, auto kTransform, class Read, class Write>
TIERBENCH_INLINE void transform_square(Read read, Write write) {
  F32 half[kOut][kIn];
  TIERBENCH_UNROLL
  for (int x = 0; x < kIn; ++x) {
    F32 column[kIn];
    F32 transformed[kOut];
    TIERBENCH_UNROLL
    for (int y = 0; y < kIn; ++y) {
      column[y] = read(y * kIn + x);
    }
    kTransform(column, transformed);
    TIERBENCH_UNROLL
    for (int y = 0; y < kOut; ++y) {
      half[y][x] = transformed[y];
    }
  }
  TIERBENCH_UNROLL
  for (int y = 0; y < kOut; ++y) {
    F32 transformed[kOut];
    kTransform(half[y], transformed);
    TIERBENCH_UNROLL
    for (int x = 0; x < kOut; ++x) {
      write(y * kOut + x, transformed[x]);
    }
  }
}

// Needs at least a vector of channels: a ragged end is covered by a last vector that overlaps the one before.
template <class F>
void transform_input(const float* const* pixels, Index channels, float* planes, Index stride) {
  for (Index next = 0; next < channels; next += kLanes) {
    const Index c = least(next, channels - kLanes);
    transform_square<F::kSize + 2, F::kSize + 2, F::input>(
        [&](int i) { return load<F32>(pixels[i] + c); },
        [&](int i, F32 value) { store(planes + i * stride + c, value); });
  }
}

template <class F>
void transform_output(const float* planes, Index stride, int vectors, float* const* pixels) {
  for (int c = 0; c < vectors * kLanes; c += kLanes) {
    transform_square<F::kSize + 2, F::kSize, F::output>(
        [&](int i) { return load<F32>(planes + i * stride + c); },
        [&](int i, F32 value) { store(pixels[i] + c, value); });
  }
}

}  // namespace
}  // namespace tierbench
