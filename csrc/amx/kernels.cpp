// AMX for int8 and bf16: Sapphire Rapids and later.
//
// Of the eight tile registers, four hold 32 x 32 sums, two hold inputs and two hold weights. A step is then
// four loads and four multiplications of 16 cycles each. tdpbssd sums in 32 bits and never saturates.
#include "amx/instructions.h"
#include "amx/operands.h"

namespace tierbench {
namespace {

constexpr int kInputs = 4, kWeights = 6;  // the first register of each; sums (r, v) are in register 2r + v

struct Int8Product {
  static constexpr int kDepth = 64;
  template <int kRow, int kVector>
  static TIERBENCH_INLINE void multiply() {
    tdpbssd<2 * kRow + kVector, kInputs + kRow, kWeights + kVector>();
  }
};

struct Bf16Product {
  static constexpr int kDepth = 32;
  template <int kRow, int kVector>
  static TIERBENCH_INLINE void multiply() {
    tdpbf16ps<2 * kRow + kVector, kInputs + kRow, kWeights + kVector>();
  }
};

void configure() {
  alignas(kCacheLine) Byte configuration[64] = {1};  // palette 1
  for (int tile = 0; tile < 8; ++tile) {
    configuration[16 + 2 * tile] = kCacheLine;
    configuration[48 + tile] = kMatrixRows;
  }
  ldtilecfg(configuration);
}

void release() { tilerelease(); }

// Calls visit(register, row, column in bytes) for each register of sums that a shape uses.
template <int kRows, int kVectors, class Visit>
TIERBENCH_INLINE void for_each_sum(Visit visit) {
  visit(std::integral_constant<int, 0>{}, 0, 0);
  if constexpr (kVectors > 1) visit(std::integral_constant<int, 1>{}, 0, kCacheLine);
  if constexpr (kRows > 1) visit(std::integral_constant<int, 2>{}, kMatrixRows, 0);
  if constexpr (kRows > 1 && kVectors > 1) visit(std::integral_constant<int, 3>{}, kMatrixRows, kCacheLine);
}

template <int kRows, int kVectors>
void start_sums(const Byte* source, Index stride) {
  if (!source) return for_each_sum<kRows, kVectors>([](auto tile, int, int) { tilezero<tile()>(); });
  for_each_sum<kRows, kVectors>([&](auto tile, int row, int column) {
    tileloadd<tile(), true>(source + row * stride + column, stride);
  });
}

template <int kRows, int kVectors>
void store_sums(Byte* target, Index stride) {
  for_each_sum<kRows, kVectors>(
      [&](auto tile, int row, int column) { tilestored<tile()>(target + row * stride + column, stride); });
}

// Tile registers are not renamed, so each is loaded as late as possible, when its last reader has finished.
template <class Product, bool kStreamsInputs, int kRows, int kVectors>
void multiply_steps(const Byte* rows, Index stride, const Index* offset, Index steps, const Byte* weights) {
  const Index* end = offset + steps;
  do {
    const Byte* inputs = rows + *offset;
    tileloadd<kWeights, !kStreamsInputs>(weights, kCacheLine);
    tileloadd<kInputs, kStreamsInputs>(inputs, stride);
    Product::template multiply<0, 0>();
    if constexpr (kRows > 1) {
      tileloadd<kInputs + 1, kStreamsInputs>(inputs + kMatrixRows * stride, stride);
      Product::template multiply<1, 0>();
    }
    if constexpr (kVectors > 1) {
      tileloadd<kWeights + 1, !kStreamsInputs>(weights + kTileBytes, kCacheLine);
      Product::template multiply<0, 1>();
      if constexpr (kRows > 1) Product::template multiply<1, 1>();
    }
    weights += kVectors * kTileBytes;
  } while (++offset != end);
}

// Dense bits cost the most power. Inlined, this loop would pass for the probe's in the check of hot loops.
__attribute__((noinline)) void fill_densely(Byte (&operand)[kTileBytes]) {
  for (int i = 0; i < kTileBytes; ++i) {
    operand[i] = i % 2 ? (i % 8 < 4 ? 0x3a : 0xba) : 37 * i + 16;  // as floats, about 0.001 of either sign
  }
}

// The multiplications alone.
template <class Product>
std::int64_t matrix_peak(Index repeats) {
  alignas(kCacheLine) Byte operand[kTileBytes];
  fill_densely(operand);
  configure();
  tileloadd<kInputs>(operand, kCacheLine);
  tileloadd<kInputs + 1>(operand, kCacheLine);
  tileloadd<kWeights>(operand, kCacheLine);
  tileloadd<kWeights + 1>(operand, kCacheLine);
  const Index steps = repeats / 4;  // a step takes about as long as four of a vector kernel
  for (Index i = 0; i < steps; ++i) {
    Product::template multiply<0, 0>();
    Product::template multiply<1, 0>();
    Product::template multiply<0, 1>();
    Product::template multiply<1, 1>();
  }
  tilestored<3>(operand, kCacheLine);
  release();
  return std::int64_t{steps} * 4 * kMatrixRows * kLanes * Product::kDepth;
}

template <class Product, int kRows, int kVectors>
MatrixTile describe_tile() {
  return {start_sums<kRows, kVectors>,
          {multiply_steps<Product, false, kRows, kVectors>, multiply_steps<Product, true, kRows, kVectors>},
          store_sums<kRows, kVectors>};
}

template <class Product, class Weights>
MatrixKernel describe_matrix(const char* name, int speedup) {
  MatrixKernel kernel{};
  kernel.name = name;
  kernel.depth = Product::kDepth;
  kernel.rows = 2 * kMatrixRows;
  kernel.vector_columns = kLanes;
  kernel.vectors = 2;
  kernel.weight_bytes = Weights::kWeightBytes;
  kernel.unit_values = 1;
  kernel.unit_bytes = sizeof(typename Weights::Weight);
  kernel.pack = pack<Weights>;
  kernel.speedup = speedup;
  kernel.spread = spread<PlainInputs>;
  kernel.widen = Weights::widen_weights;
  kernel.configure = configure;
  kernel.release = release;
  kernel.tile[0][0] = describe_tile<Product, 1, 1>();
  kernel.tile[0][1] = describe_tile<Product, 1, 2>();
  kernel.tile[1][0] = describe_tile<Product, 2, 1>();
  kernel.tile[1][1] = describe_tile<Product, 2, 2>();
  return kernel;
}

}  // namespace

void add_amx(ProductKernels& set) {
  constexpr const char* kWidened = "amx tdpbssd, widened to int8";
  set.matrix[kBf16] = describe_matrix<Bf16Product, WholeWeights<std::uint16_t>>("amx tdpbf16ps", 16);
  set.matrix[kInt8] = describe_matrix<Int8Product, WholeWeights<std::int8_t>>("amx tdpbssd", 8);
  set.matrix[kInt4Int8] = describe_matrix<Int8Product, FieldWeights<4>>(kWidened, 8);
  set.matrix[kTernaryInt8] = describe_matrix<Int8Product, FieldWeights<2>>(kWidened, 8);
  set.matrix[kTernary] = describe_matrix<Int8Product, FieldWeights<2>>(kWidened, 6);
  set.matrix[kTernary].spread_packed = spread<PackedInputs<2>>;
  set.matrix[kBinary] = describe_matrix<Int8Product, SignWeights>(kWidened, 3);
  set.matrix[kBinary].spread_packed = spread<PackedInputs<1>>;
  for (int precision = 0; precision < kPrecisions; ++precision) {
    const char* name = set.matrix[precision].name;
    if (name)
      set.second_probe[precision] = {
          name, precision == kBf16 ? matrix_peak<Bf16Product> : matrix_peak<Int8Product>};
  }
}

}  // namespace tierbench
