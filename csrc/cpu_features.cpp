#include "cpu_features.h"

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tierbench {
namespace {

#if defined(__x86_64__) || defined(TIERBENCH_SIMDE)

// The bits of XCR0 that say that the operating system saves these registers.
enum Registers : unsigned { kYmm = 0x6, kZmm = 0xe6, kTiles = 0x60000 };
enum Word { kEax, kEbx, kEcx, kEdx };

struct Feature {
  const char* name;
  unsigned leaf, subleaf;  // of CPUID
  Word word;
  int bit;
  Registers registers;
};

constexpr Feature kFeatures[] = {
    {"fma", 1, 0, kEcx, 12, kYmm},         {"f16c", 1, 0, kEcx, 29, kYmm},
    {"avx2", 7, 0, kEbx, 5, kYmm},         {"avx_vnni", 7, 1, kEax, 4, kYmm},
    {"avx512f", 7, 0, kEbx, 16, kZmm},     {"avx512dq", 7, 0, kEbx, 17, kZmm},
    {"avx512bw", 7, 0, kEbx, 30, kZmm},    {"avx512vl", 7, 0, kEbx, 31, kZmm},
    {"avx512_vnni", 7, 0, kEcx, 11, kZmm}, {"avx512_vpopcntdq", 7, 0, kEcx, 14, kZmm},
    {"avx512_bf16", 7, 1, kEax, 5, kZmm},  {"avx512_fp16", 7, 0, kEdx, 23, kZmm},
    {"amx_int8", 7, 0, kEdx, 25, kTiles},  {"amx_bf16", 7, 0, kEdx, 22, kTiles},
    {"amx_fp16", 7, 1, kEax, 21, kTiles}};

#ifdef TIERBENCH_SIMDE
bool supported(const Feature&) { return true; }
#else
bool has_bit(unsigned leaf, unsigned subleaf, Word word, int bit) {
  unsigned words[4] = {};
  __get_cpuid_count(leaf, subleaf, words + kEax, words + kEbx, words + kEcx, words + kEdx);
  return words[word] >> bit & 1;
}

// The tile registers add 8 KB to every signal's frame, so Linux grants them only to a process that asks.
bool tiles_granted() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool supported(const Feature& feature) {
  constexpr int kOsxsave = 27;  // says that XCR0 can be read
  if (!has_bit(1, 0, kEcx, kOsxsave)) return false;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & feature.registers) == feature.registers &&
         has_bit(feature.leaf, feature.subleaf, feature.word, feature.bit) &&
         (feature.registers != kTiles || tiles_granted());
}
#endif

#else

struct Feature {
  const char* name;
  int word, bit;       // in Linux's AT_HWCAP (1) or AT_HWCAP2 (2)
  const char* sysctl;  // in macOS
};

constexpr Feature kFeatures[] = {
    {"asimdhp", 1, 10, "hw.optional.arm.FEAT_FP16"}, {"asimddp", 1, 20, "hw.optional.arm.FEAT_DotProd"},
    {"asimdfhm", 1, 23, "hw.optional.arm.FEAT_FHM"}, {"i8mm", 2, 13, "hw.optional.arm.FEAT_I8MM"},
    {"bf16", 2, 14, "hw.optional.arm.FEAT_BF16"},    {"sme", 2, 23, "hw.optional.arm.FEAT_SME"}};

bool supported([[maybe_unused]] const Feature& feature) {
#if defined(__aarch64__) && defined(__APPLE__)
  int present = 0;
  std::size_t size = sizeof present;
  sysctlbyname(feature.sysctl, &present, &size, nullptr, 0);
  return present;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(feature.word == 1 ? AT_HWCAP : AT_HWCAP2) >> feature.bit & 1;
#else
  return false;
#endif
}

#endif

}  // namespace

const Features& cpu_features() {
  static const Features features = [] {
    Features found;
    for (const Feature& feature : kFeatures) {
      if (supported(feature)) found.insert(feature.name);
    }
    return found;
  }();
  return features;
}

ArmDesigner arm_designer() {
#if defined(__aarch64__) && defined(__APPLE__)
  return ArmDesigner::kApple;
#elif defined(__aarch64__) && defined(__linux__)
  constexpr int kReadsIdRegisters = 11;  // HWCAP_CPUID
  std::uint64_t id = 0;
  if (getauxval(AT_HWCAP) >> kReadsIdRegisters & 1) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return ArmDesigner(id >> 24 & 0xff);
#else
  return ArmDesigner::kUnknown;
#endif
}

}  // namespace tierbench
