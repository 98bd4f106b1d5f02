// Probes that describe the processor and bound nothing: its clock, and its memory at each size of working
// set. They time themselves, as only a small part of each call is the part that counts.
#pragma once

#include <optional>
#include <vector>

#include "problem.h"

namespace tierbench {

struct ClockReading {
  double hertz;
  double macs_per_cycle;  // zero if there was no load
};

// Measures the clock of the caller's core while all of the machine's threads run one precision's compute
// probe, or without a precision only scalar code. It takes about 3 ms.
ClockReading measure_clock(const Machine& machine, std::optional<Precision> load);

// Has each thread read `bytes` of its own buffer `repeats` times, and returns the seconds that this took.
// `bytes` is a multiple of kReadBlock.
double time_reads(const Machine& machine, const std::vector<const Byte*>& buffers, Index bytes, int style,
                  Index repeats);

// Returns the mean seconds of a load whose address comes from the load before it, in a working set of
// `bytes`, which is a multiple of kReadBlock. It overwrites the working set with a cycle of pointers.
double time_dependent_load(Byte* working_set, Index bytes);

}  // namespace tierbench
