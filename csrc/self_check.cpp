#include "self_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "attention.h"
#include "driver.h"
#include "isa.h"

namespace tierbench {
namespace {

constexpr Index kSmallL2Bytes = 4 << 10;  // a sum of a few dozen steps is cut into slices
constexpr Index kLargeL2Bytes = 1 << 20;  // a matrix unit takes several whole panels at a time
constexpr float kTolerance = 1e-3f;       // for Winograd's roundings; every other sum here is exact

Problem gemm(Precision precision, Index m, Index n, Index k) {
  Problem problem{};
  problem.precision = precision;
  problem.images = problem.groups = 1;
  problem.y = {1, 1, 1, 1, 0, 1};
  problem.x = {m, 1, 1, 1, 0, m};
  problem.channels = k;
  problem.filters = n;
  problem.output = Output::kSums;
  return problem;
}

// It is 3x3 and padded, and ends in a scale, a bias and a ReLU.
Problem convolution(Precision precision, Index size, Index channels, Index filters, Index groups) {
  Problem problem = gemm(precision, size, filters, channels);
  problem.y = problem.x = {size, 3, 1, 1, 1, size};
  problem.groups = groups;
  problem.output = Output::kFloat;
  problem.high = INFINITY;
  return problem;
}

std::vector<Problem> problems_for(const Layouts& kernel, Precision precision) {
  const Index panel = kernel.vectors * kernel.vector_columns;
  const Index depth = 4 * kernel.depth + 1;  // an odd number of steps, of which the last is ragged
  std::vector<Problem> problems{gemm(precision, 1, kStreams * panel + 1, depth),
                                gemm(precision, 2 * kernel.rows, panel + 1, 40 * kernel.depth),
                                convolution(precision, 3, 3, panel + 1, 1),
                                convolution(precision, 7, kernel.depth, 1, 1),  // leaves out its padding
                                convolution(precision, 7, 17, 17, 17)};
  if (precision == kFp32) problems.push_back(convolution(precision, 12, 16, 16, 1));  // by Winograd
  if (precision == kFp16 || precision == kBf16) {  // a network keeps its tensors in that type
    problems.push_back(convolution(precision, 3, 3, panel + 1, 1));
    problems.back().output = precision == kFp16 ? Output::kFp16 : Output::kBf16;
  }
  for (int rows = 1; rows <= kernel.rows; ++rows) {
    for (int vectors = 1; vectors <= kernel.vectors; ++vectors) {
      problems.push_back(gemm(precision, rows, vectors * kernel.vector_columns, depth));
    }
  }
  return problems;
}

// The bits of a value, in the low bytes. Integers cover their range, and floats are multiples of 1/128 from
// -1 to 1, which every format holds exactly.
std::uint32_t random_bits(Precision precision, bool is_weight, std::minstd_rand& random) {
  const int byte = static_cast<std::int8_t>(random() >> 8);
  if (precision == kBinary) return byte < 0 ? -1 : 1;
  if (precision == kTernary || (precision == kTernaryInt8 && is_weight)) return byte % 2;
  if (precision == kInt4Int8 && is_weight) return byte >> 4;
  if (precision >= kInt8 || byte == 0) return byte;
  const float value = byte / 128.0f;
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  if (precision == kFp32) return bits;
  if (precision == kBf16) return bits >> 16;
  return (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));  // the bias goes from 127 to 15
}

std::vector<Byte> random_values(const Problem& problem, Index count, bool is_weight,
                                std::minstd_rand& random) {
  std::vector<Byte> values;
  values.reserve(count * problem.value_bytes());
  for (Index i = 0; i < count; ++i) {
    const std::uint32_t bits = random_bits(problem.precision, is_weight, random);
    for (Index byte = 0; byte < problem.value_bytes(); ++byte) {
      values.push_back(bits >> 8 * byte);
    }
  }
  return values;
}

// The output has room for floats, whatever type it holds.
std::vector<float> output_of(const Machine& machine, const Problem& problem, const Byte* input,
                             const Byte* weights) {
  std::vector<float> output(problem.pixels() * problem.filters), scale, bias;
  Operands operands{};
  operands.input = input;
  operands.output = reinterpret_cast<Byte*>(output.data());
  if (problem.output != Output::kSums) {
    for (Index i = 0; i < problem.filters; ++i) {
      scale.push_back(i % 3 == 0 ? 0.5f : -1.0f);
      bias.push_back(i / 4.0f);
    }
    operands.scale = scale.data();
    operands.bias = bias.data();
  }
  const auto driver = make_driver(machine, problem);
  PackedWeights packed;
  driver->pack(weights, packed);
  driver->run(packed, operands);
  return output;
}

bool same(const Problem& problem, const std::vector<float>& left, const std::vector<float>& right) {
  const bool floats = problem.output == Output::kSums ? !problem.integer() : problem.output == Output::kFloat;
  if (!floats) return std::memcmp(left.data(), right.data(), left.size() * sizeof(float)) == 0;
  return std::equal(left.begin(), left.end(), right.begin(),
                    [](float a, float b) { return std::abs(a - b) <= kTolerance; });
}

bool agrees(const KernelSet& kernels, Index l2_bytes, const std::vector<Problem>& problems) {
  const auto pool = std::make_shared<ThreadPool>(1, std::vector<int>());
  const Machine checked{kernels, pool, l2_bytes};
  const Machine portable{kernels_for("portable"), pool, l2_bytes};
  std::minstd_rand random;
  return std::all_of(problems.begin(), problems.end(), [&](const Problem& problem) {
    const auto input = random_values(problem, problem.pixels() * problem.channels, false, random);
    const auto weights = random_values(problem, problem.macs() / problem.pixels(), true, random);
    return same(problem, output_of(checked, problem, input.data(), weights.data()),
                output_of(portable, problem, input.data(), weights.data()));
  });
}

bool vector_kernels_agree(KernelSet kernels, Precision precision) {
  kernels.matrix[precision] = {};  // or it would take some of the problems
  return agrees(kernels, kSmallL2Bytes, problems_for(kernels.product[precision], precision));
}

// The GEMM has tiles of one and of two registers each way. In slices it streams its inputs, and whole it has
// too many weights for L1, and streams those. The convolution's taps share planes.
bool matrix_kernel_agrees(KernelSet kernels, Precision precision) {
  MatrixKernel& kernel = kernels.matrix[precision];
  if (!kernel.name) return true;
  kernel.speedup = 1 << 20;  // or problems this small might go to the vector kernel
  const Index columns = 3 * kernel.vector_columns - 1;
  const Problem product = gemm(precision, 3 * kMatrixRows - 1, columns, 11 * kernel.depth - 1);
  return agrees(kernels, kSmallL2Bytes, {product, convolution(precision, 7, kernel.depth, columns, 1)}) &&
         agrees(kernels, kLargeL2Bytes, {product});
}

// One causal head, whose query, key and value are the same array. A lone query takes other code.
bool attention_agrees(const KernelSet& kernels, Precision precision, Index queries) {
  constexpr Index kKeys = 101, kDepth = 19;
  constexpr float kWeightRounding = 0.01f;  // to bf16, or of a tie to int8
  Attention problem{};
  problem.precision = precision;
  problem.batch = problem.heads = problem.key_heads = 1;
  problem.queries = queries;
  problem.keys = kKeys;
  problem.key_depth = problem.value_depth = kDepth;
  problem.first_seen = -queries;
  problem.end_seen = kKeys - queries + 1;
  problem.scale = 0.5f;
  problem.query = problem.key = problem.value = problem.result = {0, 0, 0, kDepth, 1};
  problem.query_grid = problem.key_grid = problem.value_grid =
      precision == kInt8 ? Quantization{0x1p-7f, 3} : Quantization{1, 0};
  problem.output = Output::kFloat;
  problem.low = -INFINITY;
  problem.high = INFINITY;
  std::minstd_rand random;
  const auto input = random_values(gemm(precision, 1, 1, 1), kKeys * kDepth, false, random);
  const auto output_with = [&](const KernelSet& set) {
    std::vector<float> output(queries * kDepth);
    const Machine machine{set, std::make_shared<ThreadPool>(1, std::vector<int>()), kSmallL2Bytes};
    AttentionDriver(machine, problem)
        .run({{}, input.data(), input.data(), input.data(), nullptr, reinterpret_cast<Byte*>(output.data())});
    return output;
  };
  const auto checked = output_with(kernels), right = output_with(kernels_for("portable"));
  return std::equal(checked.begin(), checked.end(), right.begin(),
                    [](float a, float b) { return std::abs(a - b) <= kWeightRounding; });
}

}  // namespace

bool agrees_with_portable(const KernelSet& kernels, Precision precision) {
  return vector_kernels_agree(kernels, precision) && matrix_kernel_agrees(kernels, precision) &&
         (precision > kInt8 ||
          (attention_agrees(kernels, precision, 1) && attention_agrees(kernels, precision, 29)));
}

}  // namespace tierbench
