// Scratch memory.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "threads.h"

namespace sigma {

// Uninitialised room for n values, aligned to a cache line, with a spare line at the end so that
// a vector may run past the last value.
template <class T> class Buffer {
 public:
  explicit Buffer(int64_t n) {
    bool possible = n >= 0 && uint64_t(n) < (uint64_t(1) << 56) / sizeof(T);
    block_ = possible ? malloc(size_t(n) * sizeof(T) + 128) : nullptr;
    if (!block_) throw OutOfMemory{};
#ifdef MADV_HUGEPAGE
    // A large block is fresh from the system, and small pages take longer to fault in than to use.
    if (size_t bytes = size_t(n) * sizeof(T); bytes >= 4 << 20)
      madvise((void*)((uintptr_t(block_) + 4095) & ~uintptr_t(4095)), bytes - 4096, MADV_HUGEPAGE);
#endif
  }
  Buffer(int64_t n, T value) : Buffer(n) {
    for (int64_t i = 0; i < n; i++) data()[i] = value;
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { free(block_); }

  T* data() const { return (T*)((uintptr_t(block_) + 63) & ~uintptr_t(63)); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  void* block_;
};

}  // namespace sigma
