// What the products and the passes both speak of.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tierbench {

using Byte = std::uint8_t;
using Index = std::ptrdiff_t;

constexpr int kCacheLine = 64;

// In the order of _OUTPUTS in fields.py. The residual of an fp16 or bf16 output has that type, and any other
// is fp32.
enum class Output { kSums, kFloat, kFp16, kBf16, kInt8, kTernary, kBinary };
constexpr int kOutputs = 7;

// A window's taps along one axis.
struct Taps {
  Index count;
  Index bytes;  // of input, from one to the next
};

}  // namespace tierbench
