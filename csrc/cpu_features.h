// What the processor can do. It is detected once, and every backend asks here.
#pragma once

#include <set>
#include <string>

namespace tierbench {

// Features are a set, not a ladder: Cooper Lake has BF16 without VPOPCNTDQ, and Ice Lake the reverse.
using Features = std::set<std::string>;

// The vector and matrix features that both the processor and the operating system support, named as in
// Linux's /proc/cpuinfo.
const Features& cpu_features();

// Who designed an Arm core, by the implementer's code in MIDR_EL1. Any other code may come too.
enum class ArmDesigner { kUnknown = 0, kQualcomm = 0x51, kApple = 0x61 };
ArmDesigner arm_designer();

}  // namespace tierbench
