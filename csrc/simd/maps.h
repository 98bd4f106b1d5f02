// Elementwise operations and rotary embedding, over a block of rows.
#pragma once

#include "simd/elementary.h"

namespace tierbench {
namespace {

template <class Reader, class Function>
__attribute__((noinline)) void map_one(const RowSource* sources, const RowTarget& target, Function function) {
  const Reader a{sources[0]};
  write_rows(target,
             [&](Index r, Index at, Index count) TIERBENCH_LAMBDA { return function(a(r, at, count)); });
}

template <class Reader, class Function>
__attribute__((noinline)) void map_two(const RowSource* sources, const RowTarget& target, Function function) {
  const Reader a{sources[0]}, b{sources[1]};
  write_rows(target, [&](Index r, Index at, Index count)
                         TIERBENCH_LAMBDA { return function(a(r, at, count), b(r, at, count)); });
}

// The operations that are common enough to have a loop for each type of input.
template <class Reader>
void combine_common(Operation operation, const RowSource* sources, const RowTarget& target) {
  switch (operation) {
    case Operation::kAdd:
      return map_two<Reader>(sources, target, [](F32 a, F32 b) { return a + b; });
    case Operation::kSub:
      return map_two<Reader>(sources, target, [](F32 a, F32 b) { return a - b; });
    case Operation::kMul:
      return map_two<Reader>(sources, target, [](F32 a, F32 b) { return a * b; });
    default:
      return map_one<Reader>(sources, target, [](F32 a) { return a; });
  }
}

void choose(const RowSource* sources, const RowTarget& target) {
  const Fp32Reader mask{sources[0]}, a{sources[1]}, b{sources[2]};
  write_rows(target, [&](Index r, Index at, Index count) TIERBENCH_LAMBDA {
    return mask(r, at, count) != 0 ? a(r, at, count) : b(r, at, count);
  });
}

void combine_floats(Operation operation, const RowSource* sources, const RowTarget& target) {
  const auto one = [&](auto function) { map_one<Fp32Reader>(sources, target, function); };
  const auto two = [&](auto function) { map_two<Fp32Reader>(sources, target, function); };
  switch (operation) {
    case Operation::kDiv:
      return two([](F32 a, F32 b) { return a / b; });
    case Operation::kMax:
      return two([](F32 a, F32 b) { return a < b ? b : a; });
    case Operation::kMin:
      return two([](F32 a, F32 b) { return b < a ? b : a; });
    case Operation::kSigmoid:
      return one([](F32 a) { return sigmoid(a); });
    case Operation::kTanh:
      return one([](F32 a) { return hyperbolic_tangent(a); });
    case Operation::kNeg:
      return one([](F32 a) { return -a; });
    case Operation::kAbs:
      return one([](F32 a) { return magnitude(a); });
    case Operation::kSqrt:
      return one([](F32 a) { return square_root(a); });
    case Operation::kReciprocal:
      return one([](F32 a) { return 1 / a; });
    case Operation::kExp:
      return one([](F32 a) { return exponential(a); });
    case Operation::kLog:
      return one([](F32 a) { return logarithm(a); });
    case Operation::kErf:
      return one([](F32 a) { return error_function(a); });
    case Operation::kPow:
      return two([](F32 a, F32 b) { return power(a, b); });
    case Operation::kEqual:
      return two([](F32 a, F32 b) { return a == b ? splat(1) : F32{}; });
    case Operation::kLess:
      return two([](F32 a, F32 b) { return a < b ? splat(1) : F32{}; });
    case Operation::kLessOrEqual:
      return two([](F32 a, F32 b) { return a <= b ? splat(1) : F32{}; });
    case Operation::kGreater:
      return two([](F32 a, F32 b) { return a > b ? splat(1) : F32{}; });
    case Operation::kGreaterOrEqual:
      return two([](F32 a, F32 b) { return a >= b ? splat(1) : F32{}; });
    case Operation::kWhere:
      return choose(sources, target);
    default:
      return combine_common<Fp32Reader>(operation, sources, target);
  }
}

// Value i turns with value i + rotated / 2.
void rotate_halves(const RowSource* sources, Index rotated, Index angles, RowTarget target) {
  const Fp32Reader x{sources[0]}, cos{sources[1]}, sin{sources[2]};
  const Index half = target.columns = rotated / 2, second = angles - half;
  write_rows(target, [&](Index r, Index at, Index count) TIERBENCH_LAMBDA {
    return x(r, at, count) * cos(r, at, count) - x(r, half + at, count) * sin(r, at, count);
  });
  target.data += half;
  write_rows(target, [&](Index r, Index at, Index count) TIERBENCH_LAMBDA {
    return x(r, half + at, count) * cos(r, second + at, count) + x(r, at, count) * sin(r, second + at, count);
  });
}

// Value 2i turns with value 2i + 1.
template <bool kAnglePerPair>
void rotate_pairs(const RowSource* sources, Index rotated, RowTarget target) {
  const Fp32Reader x{sources[0]}, cos{sources[1]}, sin{sources[2]};
  target.columns = rotated;
  write_rows(target, [&](Index r, Index at, Index count) TIERBENCH_LAMBDA {
    const auto angles = [&](const Fp32Reader& read) TIERBENCH_LAMBDA {
      if (!kAnglePerPair) return read(r, at, count);
      const F32 few = read(r, at / 2, count / 2);
      F32 doubled{};
      TIERBENCH_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        doubled[i] = few[i / 2];
      }
      return doubled;
    };
    const F32 values = x(r, at, count);
    const auto pairs = Vector<std::uint64_t>(values);
    const F32 turned = F32((pairs >> 32 | pairs << 32) ^ 0x80000000);
    return values * angles(cos) + turned * angles(sin);
  });
}

void rotate_rows(bool pairs, const RowSource* sources, Index rotated, Index angles, const RowTarget& target) {
  if (pairs) {
    (angles < rotated ? rotate_pairs<true> : rotate_pairs<false>)(sources, rotated, target);
  } else {
    rotate_halves(sources, rotated, angles, target);
  }
  RowTarget rest = target;
  rest.data += rotated;
  rest.columns -= rotated;
  const RowSource unturned{sources[0].data + 4 * rotated, sources[0].stride};
  if (rest.columns > 0) combine_floats(Operation::kIdentity, &unturned, rest);
}

template <class Extend>
void add_maps(RowKernels& set) {
  set.combine[0] = combine_floats;
  set.combine[1] = combine_common<FloatReader<ToFp16<Extend>>>;
  set.combine[2] = combine_common<FloatReader<ToBf16<Extend>>>;
  set.combine[3] = combine_common<ByteReader<Extend>>;
  set.rotate = rotate_rows;
}

}  // namespace
}  // namespace tierbench
