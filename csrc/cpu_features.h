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

}  // namespace tierbench
