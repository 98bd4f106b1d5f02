// The epilogues and passes that an instruction set gets from its vector width and a few conversions alone.
#pragma once

#include "simd/compare.h"
#include "simd/finish.h"
#include "simd/maps.h"
#include "simd/moves.h"
#include "simd/norms.h"
#include "simd/quantize.h"
#include "simd/windows.h"

namespace tierbench {
namespace {

template <class Extend>
void add_passes(PassKernels& set) {
  set.finish[static_cast<int>(Output::kSums)] = copy_sums;
  add_finishes<ToFp32, ToFp16<Extend>, ToBf16<Extend>, ToBytes<Output::kInt8, Extend>,
               ToBytes<Output::kTernary, Extend>, ToBytes<Output::kBinary, Extend>>(set);
  set.compare = compare<Extend>;
  set.range = range_of;
  set.quantize = quantize_row<Extend>;
  add_maps<Extend>(set.rows);
  add_norms(set.rows);
  add_windows<Extend>(set.rows);
  add_moves(set.rows);
}

}  // namespace
}  // namespace tierbench
