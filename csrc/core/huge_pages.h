#pragma once

#include <sys/mman.h>

#include "core/tensor.h"

namespace npu_ops {

// Asks for huge pages under a large contiguous output that is about to be written whole. On a fresh
// allocation, the faults of small pages would cost more than the kernel itself.
inline void prefer_huge_pages(const Tensor& out) {
  constexpr uintptr_t kHugePage = 1 << 21;
  int64_t bytes = item_bytes(out.dtype);
  for (int axis = Tensor::kMaxRank - 1; axis >= 0; bytes *= out.shape[axis--]) {
    if (out.shape[axis] > 1 && out.stride[axis] != bytes) return;
  }
  const auto start = reinterpret_cast<uintptr_t>(out.data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

}  // namespace npu_ops
