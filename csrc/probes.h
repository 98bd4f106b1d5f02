// The roof probes, on all of a machine's threads at once.
#pragma once

#include <vector>

#include "buffer.h"
#include "problem.h"

namespace tierbench {

// Returns the multiply-accumulates done. `repeats` are per thread, and a fast core takes over from a slow
// one.
std::int64_t run_compute_probe(const Machine& machine, std::int64_t (*peak)(Index), Index repeats);

// Each thread reads a buffer of its own, which it was also the first to touch.
class ReadProbe {
 public:
  ReadProbe(const Machine& machine, Index bytes_per_thread);

  // Reads the next `bytes` of each buffer `repeats` times, wrapping at the end. Returns the bytes read in
  // all.
  std::int64_t read(int style, Index bytes, Index repeats);

  const std::vector<Buffer>& buffers() const { return buffers_; }

 private:
  Machine machine_;
  Index size_;
  Index position_ = 0;
  std::vector<Buffer> buffers_;
};

}  // namespace tierbench
