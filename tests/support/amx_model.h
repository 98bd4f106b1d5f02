// A model of the AMX instructions that csrc/amx/ uses, after Intel's Software Developer's Manual, volume 2.
//
// It aborts where the processor would fault: on an invalid configuration, a tile that is not configured, or
// operands whose shapes do not match.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct ModelTile {
  int rows, row_bytes;
  std::uint8_t data[16][64];

  template <class T>
  T at(int row, int index) const {
    T value;
    std::memcpy(&value, data[row] + index * sizeof(T), sizeof(T));
    return value;
  }
};

thread_local ModelTile model_tiles[8];

inline void fault_unless(bool condition, const char* cause) {
  if (condition) return;
  std::fprintf(stderr, "AMX fault: %s\n", cause);
  std::abort();
}

inline ModelTile& configured(int tile) {
  fault_unless(model_tiles[tile].rows > 0, "the tile is not configured");
  return model_tiles[tile];
}

inline void tilerelease() { std::memset(model_tiles, 0, sizeof model_tiles); }

inline void ldtilecfg(const std::uint8_t* configuration) {
  tilerelease();
  fault_unless(configuration[0] == 1, "the palette is not 1");
  for (int i = 1; i < 64; ++i) {
    const bool used = (16 <= i && i < 32) || (48 <= i && i < 56);
    fault_unless(used || configuration[i] == 0, "a reserved byte is set");
  }
  for (int i = 0; i < 8; ++i) {
    ModelTile& tile = model_tiles[i];
    tile.row_bytes = configuration[16 + 2 * i] + 256 * configuration[17 + 2 * i];
    tile.rows = configuration[48 + i];
    fault_unless(tile.rows <= 16 && tile.row_bytes <= 64 && !tile.rows == !tile.row_bytes, "no such shape");
  }
}

template <int kTile>
void tilezero() {
  std::memset(configured(kTile).data, 0, sizeof(ModelTile::data));
}

template <int kTile, bool = false>
void tileloadd(const std::uint8_t* source, std::ptrdiff_t stride) {
  tilezero<kTile>();
  ModelTile& tile = configured(kTile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data[row], source + row * stride, tile.row_bytes);
  }
}

template <int kTile>
void tilestored(std::uint8_t* target, std::ptrdiff_t stride) {
  const ModelTile& tile = configured(kTile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(target + row * stride, tile.data[row], tile.row_bytes);
  }
}

// Replaces each 32-bit element (m, n) of tile `sums` by `add(element, left, right, m, n)`.
template <class Sum, class Add>
void multiply_tiles(int sums, int left, int right, Add add) {
  ModelTile& c = configured(sums);
  const ModelTile &a = configured(left), &b = configured(right);
  fault_unless(sums != left && sums != right && left != right, "a tile is named twice");
  fault_unless(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows, "shapes differ");
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) {
      const Sum sum = add(c.at<Sum>(m, n), a, b, m, n);
      std::memcpy(c.data[m] + 4 * n, &sum, 4);
    }
  }
}

template <int kSums, int kLeft, int kRight>
void tdpbssd() {
  const auto add = [](std::uint32_t sum, const ModelTile& a, const ModelTile& b, int m, int n) {
    for (int k = 0; k < a.row_bytes; ++k) {
      sum += a.at<std::int8_t>(m, k) * b.at<std::int8_t>(k / 4, 4 * n + k % 4);
    }
    return sum;
  };
  multiply_tiles<std::uint32_t>(kSums, kLeft, kRight, add);
}

// The even and the odd products are summed apart, and subnormal inputs and results become zero.
template <int kSums, int kLeft, int kRight>
void tdpbf16ps() {
  const auto flushed = [](float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 * value : value; };
  const auto widened = [&](std::uint32_t bits) {
    float value;
    bits <<= 16;
    std::memcpy(&value, &bits, 4);
    return flushed(value);
  };
  const auto add = [&](float sum, const ModelTile& a, const ModelTile& b, int m, int n) {
    float halves[2] = {};
    for (int k = 0; k < a.row_bytes / 2; ++k) {
      const float left = widened(a.at<std::uint16_t>(m, k));
      const float right = widened(b.at<std::uint16_t>(k / 2, 2 * n + k % 2));
      halves[k % 2] = flushed(std::fma(left, right, halves[k % 2]));
    }
    return flushed(flushed(sum) + flushed(halves[0] + halves[1]));
  };
  multiply_tiles<float>(kSums, kLeft, kRight, add);
}

}  // namespace
