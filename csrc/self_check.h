// Holds an instruction set's kernels to the portable ones, on the processor in hand.
//
// An emulator can be wrong where the hardware is not, and a user's compiler is not ours. So kernels that have
// only ever been emulated are checked before their first use. Each precision takes a few milliseconds.
#pragma once

#include "kernel_set.h"

namespace tierbench {

// Runs small problems through the drivers. They reach every size of tile and of depthwise block, every
// algorithm of a product, and each kind of epilogue. Passes and attention share their code with the portable
// set, but for its conversions, so a few of each stand for all.
bool agrees_with_portable(const KernelSet& kernels, Precision precision);

}  // namespace tierbench
