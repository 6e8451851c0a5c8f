// Host memory for the card's tensors. A large block costs nothing until it is written, so that
// code may size a cache to a card that is larger than this machine.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace virtual_npu {

constexpr size_t kLazyBytes = size_t{64} << 20;
constexpr size_t kPoisonFileBytes = size_t{16} << 20;
constexpr int kPoison = 0xFF;  // NaN in the floating-point dtypes, and -1 in the signed integers

struct Mapping {
  void* data;
  size_t bytes;
};

inline void unmap(void* context) {
  auto* mapping = static_cast<Mapping*>(context);
  munmap(mapping->data, mapping->bytes);
  delete mapping;
}

inline bool is_lazy(const c10::Storage& host) { return host.data_ptr().get_deleter() == &unmap; }

inline void* map_pages(void* address, size_t bytes, int flags, int file) {
  void* data = mmap(address, bytes, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, file, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "the host could not map ", bytes,
                   " bytes for the virtual NPU: ", std::strerror(errno));
  return data;
}

// A lazy block reads as zeros.
inline c10::Storage host_storage(size_t bytes) {
  c10::DataPtr data;
  if (bytes < kLazyBytes) {
    data = c10::GetCPUAllocator()->allocate(bytes);
  } else {
    void* pages = map_pages(nullptr, bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    data = {pages, new Mapping{pages, bytes}, &unmap, c10::Device(c10::kCPU)};
  }
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), c10::GetCPUAllocator(), true};
}

inline void zero_lazily(const c10::Storage& host) {
  map_pages(host.mutable_data(), host.nbytes(), MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1);
}

inline int poison_file() {
  int file = memfd_create("virtual NPU", MFD_CLOEXEC);
  TORCH_CHECK(file >= 0 && ftruncate(file, kPoisonFileBytes) == 0,
              "the virtual NPU could not make a file in memory: ", std::strerror(errno));
  void* pages = map_pages(nullptr, kPoisonFileBytes, MAP_SHARED, file);
  std::memset(pages, kPoison, kPoisonFileBytes);
  munmap(pages, kPoisonFileBytes);
  return file;
}

// Make a read of memory that was never written show in the results.
inline void poison(const c10::Storage& host, bool holds_bools = false) {
  auto* data = static_cast<char*>(host.mutable_data());
  const size_t bytes = host.nbytes();
  if (holds_bools || !is_lazy(host)) {
    if (bytes) std::memset(data, holds_bools ? 1 : kPoison, bytes);  // a bool is only 0 or 1
    return;
  }
  static const int file = poison_file();
  for (size_t done = 0; done < bytes; done += kPoisonFileBytes) {
    map_pages(data + done, std::min(kPoisonFileBytes, bytes - done), MAP_PRIVATE | MAP_FIXED, file);
  }
}

}  // namespace virtual_npu
