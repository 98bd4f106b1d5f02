// Finds kernels by name: the instruction sets that this processor runs, and the number formats.
#pragma once

#include <string>
#include <vector>

#include "kernel_set.h"

namespace tierbench {

// Slowest first. `avx512` and `neon` use every extension that the processor has; a name such as
// `avx512-base` stops short of some, as an older processor would.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument for a name that instruction_sets() lacks.
const KernelSet& kernels_for(const std::string& name);

// Whether this set has kernels of this precision that have never been tested on real hardware.
bool only_emulated(const std::string& name, Precision precision);

// Throws std::invalid_argument for a number format that has no kernels here.
Precision precision_named(const std::string& name);

}  // namespace tierbench
