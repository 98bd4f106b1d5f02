// All the code of one instruction set.
#pragma once

#include "attention_kernels.h"
#include "kernel.h"
#include "pass_kernels.h"

namespace tierbench {

struct KernelSet : ProductKernels, PassKernels {
  AttentionKernels attention;
};

}  // namespace tierbench
