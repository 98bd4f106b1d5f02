// Aligned memory for packed weights and scratch.
#pragma once

#include "types.h"

namespace tierbench {

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return divide_up(value, multiple) * multiple; }

// Zeroed, and aligned to a cache line. Large buffers ask for huge pages, and are not touched here, so their
// pages land on the memory node of the thread that first writes them.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index bytes);
  Buffer(Buffer&& other) noexcept { *this = static_cast<Buffer&&>(other); }
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  template <class T = Byte>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }
  Index size() const { return size_; }

  // For scratch: at least `bytes`, holding anything.
  template <class T = Byte>
  T* at_least(Index bytes) {
#ifdef __SANITIZE_ADDRESS__
    if (bytes < size_) *this = Buffer();  // room to spare would hide an overrun
#endif
    if (bytes > size_) *this = Buffer(bytes);
    return data<T>();
  }

 private:
  Byte* data_ = nullptr;
  Index size_ = 0;
  void* mapping_ = nullptr;
  Index mapped_ = 0;
};

}  // namespace tierbench
