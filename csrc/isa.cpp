#include "isa.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tierbench {
namespace {

using Features = std::set<std::string>;

// Those that some kernel needs, of what the processor and the operating system support.
Features cpu_features() {
  Features found;
#if defined(TIERBENCH_SIMDE)
#define TIERBENCH_DETECT(feature) found.insert(feature)
#elif defined(__x86_64__)
#define TIERBENCH_DETECT(feature) \
  if (__builtin_cpu_supports(feature)) found.insert(feature)
#endif

#if defined(TIERBENCH_DETECT)
  TIERBENCH_DETECT("avx2");
  TIERBENCH_DETECT("fma");
  TIERBENCH_DETECT("avx512f");
  TIERBENCH_DETECT("avx512bw");
  TIERBENCH_DETECT("avx512dq");
  TIERBENCH_DETECT("avx512vl");
  TIERBENCH_DETECT("avx512vnni");
  TIERBENCH_DETECT("avx512vpopcntdq");
#elif defined(__aarch64__) && defined(__APPLE__)
  int dot = 0;
  std::size_t size = sizeof dot;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &dot, &size, nullptr, 0);
  if (dot) found.insert("dotprod");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.insert("dotprod");
#endif
  return found;
}

// Kernels that build on those of the level before, where the processor has the features that they need.
struct Level {
  const char* name;
  void (*add)(KernelSet&);
  Features needs;

  bool runs_on(const Features& features) const {
    return std::includes(features.begin(), features.end(), needs.begin(), needs.end());
  }
};

// One instruction set's levels. The highest that is supported goes by the family's name.
struct Family {
  const char* name;
  std::vector<Level> levels;
};

std::vector<Family> families() {
  std::vector<Family> all{{"portable", {{"portable", add_portable, {}}}}};
#if defined(TIERBENCH_DETECT)
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask for.
  all.push_back({"avx2", {{"avx2", add_avx2, {"avx2", "fma"}}}});
  all.push_back({"avx512",
                 {{"avx512-base", add_avx512, {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}},
                  {"avx512-vnni", add_avx512_vnni, {"avx512vnni"}},
                  {"avx512-vpopcntdq", add_avx512_popcount, {"avx512vpopcntdq"}}}});
#elif defined(__aarch64__)
  all.push_back({"neon", {{"neon-base", add_neon, {}}, {"neon-sdot", add_neon_dot, {"dotprod"}}}});
#endif
  return all;
}

struct NamedSet {
  std::string name;
  KernelSet kernels;
};

const std::vector<NamedSet>& supported_sets() {
  static const std::vector<NamedSet> sets = [] {
    const Features features = cpu_features();
    std::vector<NamedSet> found;
    for (const Family& family : families()) {
      KernelSet kernels{};
      for (const Level& level : family.levels) {
        if (!level.runs_on(features)) break;
        level.add(kernels);
        found.push_back({level.name, kernels});
      }
      if (family.levels.front().runs_on(features)) found.back().name = family.name;
    }
    return found;
  }();
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const NamedSet& set : supported_sets()) {
    names.push_back(set.name);
  }
  return names;
}

const KernelSet& kernels_for(const std::string& name) {
  for (const NamedSet& set : supported_sets()) {
    if (set.name == name) return set.kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

Precision precision_named(const std::string& name) {
  static const std::map<std::string, Precision> precisions{
      {"fp32", kFp32},       {"fp16", kFp16},          {"bf16", kBf16},
      {"int8", kInt8},       {"int4-int8", kInt4Int8}, {"ternary-int8", kTernaryInt8},
      {"ternary", kTernary}, {"binary", kBinary}};
  const auto found = precisions.find(name);
  if (found == precisions.end()) throw std::invalid_argument("the native kernels have no " + name);
  return found->second;
}

}  // namespace tierbench
