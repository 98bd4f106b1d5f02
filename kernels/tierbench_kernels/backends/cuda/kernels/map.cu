// Elementwise operations and conversions, over one or two inputs that broadcast.
#include "epilogue.cuh"
#include "pass.cuh"

enum Operation : int { kIdentity, kAdd, kSub, kMul, kDiv, kMax, kMin, kSigmoid, kTanh };  // ARITY in walks.py
enum Storage : int { kFloats, kBytes, kIntegers };

// It reads as (value - zero) x step.
struct Source {
  const void* values;  // null for an absent second input
  double exact_step;
  float step, zero;
  Storage storage;
  int repeats;  // along the innermost axis
};

// The bits as they are, so that nothing waits for the load yet. Bytes share the first word.
template <int kCount>
TIERBENCH_DEVICE Vector<unsigned, kCount> fetch(const Source& source, unsigned at) {
  Vector<unsigned, kCount> bits = {};
  const unsigned* words = static_cast<const unsigned*>(source.values) + at;
  if (source.repeats) {
    bits.at[0] = source.storage == kBytes ? load_bytes<1>(source.values, at) : *words;
  } else if (source.storage == kBytes) {
    bits.at[0] = load_bytes<kCount>(source.values, at);
  } else {
    bits = load_vector<kCount>(words);
  }
  return bits;
}

// Less the zero point, and not yet times the step.
template <int kCount>
TIERBENCH_DEVICE Vector<float, kCount> decode(const Source& source, const Vector<unsigned, kCount>& bits) {
  Vector<float, kCount> values;
  if (source.storage == kBytes) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values.at[i] = byte_value(bits.at[0], i);
  } else if (source.storage == kIntegers) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values.at[i] = static_cast<int>(bits.at[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values.at[i] = __uint_as_float(bits.at[i]);
  }
#pragma unroll
  for (int i = kCount - 1; i >= 0; --i)
    values.at[i] = (source.repeats ? values.at[0] : values.at[i]) - source.zero;
  return values;
}

// OPERATIONS is the length of ARITY. The last branches of `combine` and `costly` take whatever is left.
static_assert(OPERATIONS == 9, "give each operation of ARITY its code in combine() or costly()");

static __device__ __noinline__ float costly(Operation operation, float a, float b) {
  if (operation == kDiv) return a / b;
  return operation == kTanh ? tanhf(a) : 1 / (1 + expf(-a));
}

// What fp32 gave as `rounded`, worked out again where the operation is one that quantized networks use.
static __device__ __noinline__ double precise(Operation operation, float a, double a_step, float b,
                                              double b_step, float rounded) {
  const double x = a * a_step, y = b * b_step;
  return operation > kMul ? rounded : operation == kMul ? x * y : operation == kSub ? x - y : x + y;
}

template <int kCount>
TIERBENCH_DEVICE Vector<float, kCount> combine(Operation operation, const Vector<float, kCount>& a,
                                               float a_step, const Vector<float, kCount>& b, float b_step) {
  Vector<float, kCount> values;
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values.at[i] = function(a.at[i] * a_step, b.at[i] * b_step);
  };
  if (operation == kIdentity) {
    each([](float x, float) { return x; });
  } else if (operation <= kSub) {
    each([&](float x, float y) { return fmaf(y, operation == kSub ? -1.0f : 1.0f, x); });
  } else if (operation == kMul) {
    each([](float x, float y) { return x * y; });
  } else if (operation == kMax || operation == kMin) {
    each([&](float x, float y) { return x != x || (operation == kMax ? x > y : x < y) ? x : y; });
  } else {
    each([&](float x, float y) { return costly(operation, x, y); });
  }
  return values;
}

template <int kCount>
TIERBENCH_DEVICE void finish(const Source& left, const Vector<float, kCount>& a, const Source& right,
                             const Vector<float, kCount>& b, const Epilogue& e, const Divisor& channels,
                             unsigned index, Operation operation) {
  const auto values = combine(operation, a, left.step, b, right.step);
  unsigned pixel = index;
  store(e, index, channels.split(pixel), values, [&](int i) {
    return precise(operation, a.at[i], left.exact_step, b.at[i], right.exact_step, values.at[i]);
  });
}

// `count` is of vectors.
template <int kCount>
TIERBENCH_DEVICE void map(const Source& left, const Source& right, const Walk& walk, const Epilogue& e,
                          const Divisor& channels, unsigned count, Operation operation) {
  Vector<unsigned, kCount> left_bits[kItems], right_bits[kItems] = {};
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const auto at = walk.offsets(min(item_index(item), count - 1) * kCount);
    left_bits[item] = fetch<kCount>(left, at.at[0]);
    if (right.values) right_bits[item] = fetch<kCount>(right, at.at[1]);
  }
  // Unrolled, this loop takes NVRTC over a minute. So the items queue up, since registers have no index.
#pragma unroll 1
  for (int item = 0; item < kItems && item_index(item) < count; ++item) {
    const unsigned index = item_index(item) * kCount;
    const auto a = decode(left, left_bits[0]);
    Vector<float, kCount> b = {};
    if (right.values) b = decode(right, right_bits[0]);
#pragma unroll
    for (int i = 1; i < kItems; ++i)
      left_bits[i - 1] = left_bits[i], right_bits[i - 1] = right_bits[i];
    finish(left, a, right, b, e, channels, index, operation);
  }
}

#define TIERBENCH_MAP(kCount)                                                                           \
  TIERBENCH_PASS map_##kCount(const Source left, const Source right, const Walk walk, const Epilogue e, \
                              const Divisor channels, unsigned count, int operation) {                  \
    map<kCount>(left, right, walk, e, channels, count, static_cast<Operation>(operation));              \
  }

TIERBENCH_MAP(1)
TIERBENCH_MAP(4)

// Bytes to bytes, where neither input repeats along the innermost axis. At four a thread, the instructions
// around each load would take longer than the memory.
TIERBENCH_PASS map_16(const Source left, const Source right, const Walk walk, const Epilogue e,
                      const Divisor channels, unsigned count, int operation) {
  const unsigned item = blockIdx.x * kThreads + threadIdx.x, index = 16 * item;
  if (item >= count) return;
  const auto at = walk.offsets(index);
  const auto left_bits = load_vector<4>(static_cast<const unsigned*>(left.values) + at.at[0] / 4);
  Vector<unsigned, 4> right_bits = {};
  if (right.values) right_bits = load_vector<4>(static_cast<const unsigned*>(right.values) + at.at[1] / 4);
  Vector<float, 16> a, b;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    a.at[i] = byte_value(left_bits.at[i / 4], i % 4, left.zero);
    b.at[i] = byte_value(right_bits.at[i / 4], i % 4, right.zero);
  }
  finish(left, a, right, b, e, channels, index, static_cast<Operation>(operation));
}
