#include "probes.h"

#include <algorithm>
#include <atomic>

namespace tierbench {

std::int64_t run_compute_probe(const Machine& machine, std::int64_t (*peak)(Index), Index repeats) {
  const int threads = machine.pool->threads();
  const Index shares = threads == 1 ? 1 : 32;
  std::atomic<std::int64_t> macs{0};
  machine.pool->run(threads * shares, [&](Index) { macs += peak(repeats / shares); });
  return macs;
}

ReadProbe::ReadProbe(const Machine& machine, Index bytes_per_thread)
    : machine_(machine),
      size_(std::max(bytes_per_thread / kReadBlock, Index{1}) * kReadBlock),
      buffers_(machine.pool->threads()) {
  machine_.pool->run(buffers_.size(), [&](Index thread) {
    buffers_[thread] = Buffer(size_);
    // Untouched or equal pages could all be backed by one, which would then stay in the cache.
    auto* words = buffers_[thread].data<std::uint64_t>();
    for (Index i = 0; i < size_ / 8; ++i) {
      words[i] = reinterpret_cast<std::uintptr_t>(words + i) * 0x9e3779b97f4a7c15;
    }
  });
}

std::int64_t ReadProbe::read(int style, Index bytes, Index repeats) {
  bytes = std::clamp(bytes / kReadBlock * kReadBlock, kReadBlock, size_);
  if (position_ + bytes > size_) position_ = 0;
  machine_.pool->run(buffers_.size(), [&](Index thread) {
    machine_.kernels.read[style % kReadStyles](buffers_[thread].data() + position_, bytes, repeats);
  });
  position_ += bytes;
  return bytes * repeats * buffers_.size();
}

}  // namespace tierbench
