// All the code of one instruction set.
#pragma once

#include "kernel.h"
#include "pass_kernels.h"

namespace tierbench {

struct KernelSet : ProductKernels, PassKernels {};

}  // namespace tierbench
