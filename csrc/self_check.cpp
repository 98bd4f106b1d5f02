#include "self_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "attention.h"
#include "driver.h"
#include "isa.h"
#include "pass.h"

namespace tierbench {
namespace {

constexpr Index kSmallL2Bytes = 4 << 10;  // a sum of a few dozen steps is cut into slices
constexpr Index kLargeL2Bytes = 1 << 20;  // a matrix unit takes several whole panels at a time
constexpr float kTolerance = 1e-3f;       // for Winograd and the functions; every other sum here is exact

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

// Every depthwise kernel, and then each size of group with a dilation, which only the lanewise kernels take.
void add_narrow_groups(const DepthwiseKernel& kernel, Precision precision, std::vector<Problem>& problems) {
  for (Index taps = 3; taps <= kMaxDepthwiseTaps; taps += 2) {
    for (Index stride : {1, 2}) {
      for (Index pixels : kernel.pixels) {
        problems.push_back(convolution(precision, 2, 17, 17, 17));
        problems.back().x = {pixels * stride, taps, stride, 1, taps / 2, pixels};
      }
    }
  }
  for (int size = 0; size < kLanewiseSizes; ++size) {
    problems.push_back(convolution(precision, 2, 24, 24, 24 >> size));
    problems.back().x = {7, 3, 1, 2, 2, 7};
  }
}

// The epilogues that networks of this precision use.
void add_epilogues(Precision precision, Index filters, std::vector<Problem>& problems) {
  const auto add = [&](Output output) -> Problem& {
    problems.push_back(convolution(precision, 3, 3, filters, 1));
    problems.back().output = output;
    problems.back().low = -INFINITY;
    return problems.back();
  };
  if (precision == kFp32) add(Output::kFloat).activation = Activation::kGelu;
  if (precision == kFp16) add(Output::kFp16);
  if (precision == kBf16) add(Output::kBf16);
  if (precision == kInt8) {
    add(Output::kInt8);
    add(Output::kTernary).packed_output = true;
    problems.back().filters = 32;  // a whole word
    add(Output::kFloat).quantizes_input = true;
  }
}

std::vector<Problem> problems_for(const KernelSet& kernels, Precision precision) {
  const Layouts& kernel = kernels.product[precision];
  const Index panel = kernel.vectors * kernel.vector_columns;
  const Index depth = 4 * kernel.depth + 1;  // an odd number of steps, of which the last is ragged
  std::vector<Problem> problems{gemm(precision, 1, kStreams * panel + 1, depth),
                                gemm(precision, 2 * kernel.rows, panel + 1, 40 * kernel.depth),
                                convolution(precision, 3, 3, panel + 1, 1),
                                convolution(precision, 7, kernel.depth, 1, 1)};  // leaves out its padding
  if (precision <= kInt8) add_narrow_groups(kernels.lanewise[precision][0].depthwise, precision, problems);
  add_epilogues(precision, panel + 1, problems);
  if (precision == kFp32) problems.push_back(convolution(precision, 12, 16, 16, 1));  // by Winograd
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

std::vector<Byte> random_values(Precision precision, Index count, bool is_weight, std::minstd_rand& random) {
  std::vector<Byte> values;
  values.reserve(count * value_bytes(precision));
  for (Index i = 0; i < count; ++i) {
    const std::uint32_t bits = random_bits(precision, is_weight, random);
    for (Index byte = 0; byte < value_bytes(precision); ++byte) {
      values.push_back(bits >> 8 * byte);
    }
  }
  return values;
}

// Whether run(machine, output) fills room for `values` floats alike with these kernels and the portable ones.
// With no tolerance the bytes must be equal, whatever type they hold. The portable kernels go last, or the
// scratch that they left could pass for the work of the others.
template <class Run>
bool same_outputs(const KernelSet& kernels, Index l2_bytes, Index values, float tolerance, const Run& run) {
  const auto output_with = [&](const KernelSet& set) {
    std::vector<float> output(values);
    run(Machine{set, std::make_shared<ThreadPool>(1, std::vector<int>()), l2_bytes},
        reinterpret_cast<Byte*>(output.data()));
    return output;
  };
  const std::vector<float> checked = output_with(kernels);
  const std::vector<float> right = output_with(kernels_for("portable"));
  if (tolerance == 0) return std::memcmp(checked.data(), right.data(), values * sizeof(float)) == 0;
  return std::equal(checked.begin(), checked.end(), right.begin(),
                    [=](float a, float b) { return std::abs(a - b) <= tolerance; });
}

// An int8 output goes through a table, and a packed one comes from thresholds.
void run_product(const Machine& machine, const Problem& problem, const Byte* input, const Byte* weights,
                 Byte* output) {
  const bool to_int8 = problem.output == Output::kInt8;
  std::vector<float> scale, bias;
  for (Index i = 0; i < problem.filters; ++i) {
    scale.push_back((i % 3 == 0 ? 0.5f : -1.0f) / (to_int8 ? 256 : 1));
    bias.push_back(i / 4.0f);
  }
  std::vector<std::int32_t> thresholds;
  for (Index i = -problem.filters; i < problem.filters; ++i) {
    thresholds.push_back(512 * i);
  }
  std::array<Byte, kTableBytes> table;
  for (int i = 0; i < kTableBytes; ++i) {
    table[i] = 7 * i + 1;
  }
  Operands operands{};
  operands.input = input;
  operands.output = output;
  if (problem.packed_output) {
    operands.thresholds = thresholds.data();
  } else if (problem.output != Output::kSums) {
    operands.scale = scale.data();
    operands.bias = bias.data();
    operands.table = to_int8 ? table.data() : nullptr;
  }
  const auto driver = make_driver(machine, problem);
  PackedWeights packed;
  driver->pack(weights, packed);
  driver->run(packed, operands);
}

bool agrees(const KernelSet& kernels, Index l2_bytes, const std::vector<Problem>& problems) {
  std::minstd_rand random;
  return std::all_of(problems.begin(), problems.end(), [&](const Problem& problem) {
    const auto input = random_values(problem.quantizes_input ? kFp32 : problem.precision,
                                     problem.y.size * problem.x.size * problem.channels, false, random);
    const auto weights = random_values(problem.precision, problem.macs() / problem.pixels(), true, random);
    const bool floats =
        problem.output == Output::kSums ? !problem.integer() : problem.output == Output::kFloat;
    return same_outputs(kernels, l2_bytes, problem.pixels() * problem.filters, floats ? kTolerance : 0,
                        [&](const Machine& machine, Byte* output) {
                          run_product(machine, problem, input.data(), weights.data(), output);
                        });
  });
}

bool vector_kernels_agree(KernelSet kernels, Precision precision) {
  kernels.matrix[precision] = {};  // or it would take some of the problems
  return agrees(kernels, kSmallL2Bytes, problems_for(kernels, precision));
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
  problem.query_qparams = problem.key_qparams = problem.value_qparams =
      precision == kInt8 ? Quantization{0x1p-7f, 3} : Quantization{1, 0};
  problem.output = Output::kFloat;
  problem.low = -INFINITY;
  problem.high = INFINITY;
  std::minstd_rand random;
  const auto input = random_values(precision, kKeys * kDepth, false, random);
  return same_outputs(kernels, kSmallL2Bytes, queries * kDepth, kWeightRounding,
                      [&](const Machine& machine, Byte* output) {
                        AttentionDriver(machine, problem)
                            .run({{}, input.data(), input.data(), input.data(), nullptr, output});
                      });
}

// From this precision's values to fp32. A pool takes each row for an image, three pixels wide.
bool passes_agree(const KernelSet& kernels, Precision precision) {
  constexpr Index kRows = 3, kChannels = 21;
  constexpr Storage kStorages[] = {Storage::kFloat, Storage::kFp16, Storage::kBf16, Storage::kInt8};
  constexpr Operation kOperations[] = {Operation::kMul,       Operation::kErf,     Operation::kSoftmax,
                                       Operation::kLayerNorm, Operation::kMaxPool, Operation::kAveragePool};
  Pass pass{};
  pass.shape = {kRows, kChannels};
  pass.sources.assign(2, {kStorages[precision], {kChannels, 1}, 3, 0x1p-7});
  pass.y = {1, 1, 1, 1, 0, 1};
  pass.x = {3, 2, 1, 1, 0, 2};
  pass.output = Output::kFloat;
  pass.low = -INFINITY;
  pass.high = INFINITY;
  std::minstd_rand random;
  const auto input = random_values(precision, kRows * pass.x.size * kChannels, false, random);
  return std::all_of(std::begin(kOperations), std::end(kOperations), [&](Operation operation) {
    pass.operation = operation;
    return same_outputs(kernels, kSmallL2Bytes, kRows * pass.x.outputs * kChannels, kTolerance,
                        [&](const Machine& machine, Byte* output) {
                          run_pass(machine, pass, {{}, {input.data(), input.data()}, output});
                        });
  });
}

}  // namespace

bool agrees_with_portable(const KernelSet& kernels, Precision precision) {
  if (!vector_kernels_agree(kernels, precision) || !matrix_kernel_agrees(kernels, precision)) return false;
  if (precision > kInt8) return true;  // the narrower integers use int8's passes and attention
  return passes_agree(kernels, precision) && attention_agrees(kernels, precision, 1) &&
         attention_agrees(kernels, precision, 29);
}

}  // namespace tierbench
