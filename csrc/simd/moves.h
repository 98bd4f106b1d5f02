// Kernels that move values without looking at them.
#pragma once

#include "simd/rows.h"

namespace tierbench {
namespace {

// Copies from(r) to each row, in pieces of kPiece bytes. The last piece overlaps the one before it.
template <int kPiece = kVectorBytes, class From>
TIERBENCH_INLINE void copy_pieces(From from, Index rows, Index bytes, Byte* target, Index stride) {
  if constexpr (kPiece > 1) {
    if (bytes < kPiece) return copy_pieces<kPiece / 2>(from, rows, bytes, target, stride);
  }
  using Piece = Vector<Byte, kPiece>;
  const Index last = bytes - kPiece;
  for (Index r = 0; r < rows; ++r) {
    const Byte* source = from(r);
    for (Index at = 0; at < last; at += kPiece) {
      store(target + r * stride + at, load<Piece>(source + at));
    }
    store(target + r * stride + last, load<Piece>(source + last));
  }
}

void copy_rows(RowSource source, Index rows, Index bytes, Byte* target, Index stride) {
  copy_pieces([=](Index r) { return source.data + r * source.stride; }, rows, bytes, target, stride);
}

void take_rows(const Byte* source, Index size, const std::int32_t* indices, Index count, Index bytes,
               Byte* target) {
  const auto from = [=](Index r) { return source + (indices[r] + (indices[r] < 0 ? size : 0)) * bytes; };
  copy_pieces(from, count, bytes, target, bytes);
}

// With a constant count of planes, the compiler turns this into shuffles.
template <class Value, int kPlanes>
void interleave_values(const Value* __restrict source, Index stride, Index pixels, Value* __restrict target) {
  for (Index pixel = 0; pixel < pixels; ++pixel) {
    for (int plane = 0; plane < kPlanes; ++plane) {
      target[pixel * kPlanes + plane] = source[plane * stride + pixel];
    }
  }
}

template <class Value>
void interleave_as(RowSource source, Index planes, Index pixels, Byte* target) {
  constexpr decltype(&interleave_values<Value, 2>) kByPlanes[] = {
      interleave_values<Value, 2>, interleave_values<Value, 3>, interleave_values<Value, 4>};
  kByPlanes[planes - 2](reinterpret_cast<const Value*>(source.data), source.stride / Index{sizeof(Value)},
                        pixels, reinterpret_cast<Value*>(target));
}

void interleave_planes(RowSource source, Index planes, Index pixels, Index bytes, Byte* target) {
  if (bytes == 1) return interleave_as<Byte>(source, planes, pixels, target);
  if (bytes == 2) return interleave_as<std::uint16_t>(source, planes, pixels, target);
  interleave_as<std::uint32_t>(source, planes, pixels, target);
}

void add_moves(RowKernels& set) {
  set.copy = copy_rows;
  set.take = take_rows;
  set.interleave = interleave_planes;
}

}  // namespace
}  // namespace tierbench
