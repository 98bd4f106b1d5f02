#include "isa.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "cpu_features.h"

namespace tierbench {
namespace {

// Where an extension's kernels have passed their tests.
enum class Tested { kOnHardware, kOnlyEmulated };

// The kernels of some CPU features. They replace those of the extensions before them in a set.
struct Extension {
  void (*add)(ProductKernels&);
  void (*add_passes)(PassKernels&);  // may be null
  Features needs;
  Tested tested = Tested::kOnHardware;
  void (*add_attention)(AttentionKernels&) = nullptr;

  bool supported() const {
    return std::includes(cpu_features().begin(), cpu_features().end(), needs.begin(), needs.end());
  }
  bool operator==(const Extension& other) const { return add == other.add; }
};

struct InstructionSet {
  const char* name;
  std::vector<Extension> required;
  std::vector<Extension> optional = {};

  // Those that this processor has, or none if it lacks one that is required.
  std::vector<Extension> extensions() const {
    const auto supported = [](const Extension& extension) { return extension.supported(); };
    if (!std::all_of(required.begin(), required.end(), supported)) return {};
    std::vector<Extension> found = required;
    std::copy_if(optional.begin(), optional.end(), std::back_inserter(found), supported);
    return found;
  }
};

// Slowest first.
std::vector<InstructionSet> sets_of_this_build() {
  const InstructionSet portable{
      "portable", {{add_portable, add_portable_passes, {}, Tested::kOnHardware, add_portable_attention}}};
#if defined(__x86_64__) || defined(TIERBENCH_SIMDE)
  const Extension avx2{
      add_avx2, add_avx2_passes, {"avx2", "fma", "f16c"}, Tested::kOnHardware, add_avx2_attention};
  const Extension avx_vnni{add_avx_vnni, nullptr, {"avx_vnni"}};
  const Extension avx512{add_avx512,
                         add_avx512_passes,
                         {"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"},
                         Tested::kOnHardware,
                         add_avx512_attention};
  const Extension vnni{add_avx512_vnni, nullptr, {"avx512_vnni"}};
  const Extension popcount{add_avx512_popcount, nullptr, {"avx512_vpopcntdq"}};
  const Extension bf16{add_avx512_bf16, add_avx512_bf16_passes, {"avx512_bf16"}};
  const Extension amx{add_amx, nullptr, {"amx_int8", "amx_bf16"}, Tested::kOnlyEmulated};
  return {portable,
          {"avx2", {avx2}},
          {"avx2-vnni", {avx2, avx_vnni}},
          {"avx512-base", {avx512}},
          {"avx512-vnni", {avx512, vnni}},
          {"avx512", {avx512}, {vnni, popcount, bf16}},
          {"amx", {avx512, amx}, {vnni, popcount, bf16}}};
#elif defined(__aarch64__)
  const Extension neon{add_neon, add_neon_passes, {}, Tested::kOnlyEmulated, add_neon_attention};
  const Extension dot{add_neon_dot, nullptr, {"asimddp"}, Tested::kOnlyEmulated};
  const Extension fp16{add_neon_fp16, nullptr, {"asimdhp"}, Tested::kOnlyEmulated};
  const Extension fmlal{add_neon_fmlal, nullptr, {"asimdhp", "asimdfhm"}, Tested::kOnlyEmulated};
  const Extension i8mm{add_neon_i8mm, nullptr, {"asimddp", "i8mm"}, Tested::kOnlyEmulated};
  const Extension bf16{add_neon_bf16, nullptr, {"bf16"}, Tested::kOnlyEmulated};
  // Some cores have an instruction and are faster without it. By cpufp's published peaks, smmla is no faster
  // than sdot on Apple's M2 and M4 or Qualcomm's Oryon, and Apple's bfmmla and bfdot are slower than fp32.
  const ArmDesigner designer = arm_designer();
  std::vector<Extension> later{dot, fp16, fmlal};
  if (designer != ArmDesigner::kApple && designer != ArmDesigner::kQualcomm) later.push_back(i8mm);
  if (designer != ArmDesigner::kApple) later.push_back(bf16);
  return {portable, {"neon-base", {neon}}, {"neon-sdot", {neon, dot}}, {"neon", {neon}, later}};
#else
  return {portable};
#endif
}

struct SupportedSet {
  std::string name;
  std::vector<Extension> extensions;
  KernelSet kernels;
};

const std::vector<SupportedSet>& supported_sets() {
  static const std::vector<SupportedSet> sets = [] {
    std::vector<SupportedSet> found;
    for (const InstructionSet& set : sets_of_this_build()) {
      SupportedSet supported{set.name, set.extensions(), {}};
      if (supported.extensions.empty()) continue;
      // Where a set stops short of nothing that this processor has, only the plain name is listed.
      if (!found.empty() && found.back().extensions == supported.extensions) found.pop_back();
      for (const Extension& extension : supported.extensions) {
        extension.add(supported.kernels);
        if (extension.add_passes) extension.add_passes(supported.kernels);
        if (extension.add_attention) extension.add_attention(supported.kernels.attention);
      }
      found.push_back(supported);
    }
    return found;
  }();
  return sets;
}

const SupportedSet& set_named(const std::string& name) {
  for (const SupportedSet& set : supported_sets()) {
    if (set.name == name) return set;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const SupportedSet& set : supported_sets()) {
    names.push_back(set.name);
  }
  return names;
}

const KernelSet& kernels_for(const std::string& name) { return set_named(name).kernels; }

bool only_emulated(const std::string& name, Precision precision) {
  KernelSet emulated{};
  for (const Extension& extension : set_named(name).extensions) {
    if (extension.tested == Tested::kOnlyEmulated) extension.add(emulated);
  }
  return emulated.product[precision].name || emulated.matrix[precision].name;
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
