// Writes rows into a paged cache [pages, page size, heads, width], skipping slot -1. Shapes and
// dtypes are the caller's to check; a bad slot throws OutOfRange before any write.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "kernels/interface.h"

namespace npu_ops {

// A copy, so that what was checked is what is used.
std::vector<int64_t> checked_slots(const Tensor& slots, const Tensor& cache);

// Turns fp32 rows into a cache's dtype: codes by DeepSeek's rule, or floats.
class RowConverter {
 public:
  RowConverter(const Kernels& kernels, DType dtype, int64_t width, int64_t groups,
               bool power_of_two);

  // `rows` and `out` are contiguous, and `rows` has a block of slack. Returns [count][groups]
  // scales for codes, valid until the next call. It prefetches as many bytes as `rows` has from
  // `upcoming`.
  const float* convert(const float* rows, int64_t count, char* out, const char* upcoming);
  // The same, for all heads of one slot. `scale_cache` is [pages, page size, heads, groups].
  void write(const float* rows, const Tensor& cache, const Tensor& scale_cache, int64_t slot);

 private:
  const Kernels& kernels_;
  const DType dtype_;
  const int64_t width_, groups_;
  const ScaleRule rule_;
  Scratch<float> per_block_;
  Scratch<char> converted_;
};

// `rows` is [tokens, heads, width].
void write_cache(const Tensor& cache, const Tensor& slots, const Tensor& rows);
void write_quantised_cache(const Kernels& kernels, const Tensor& cache, const Tensor& scale_cache,
                           const Tensor& slots, const Tensor& rows, bool power_of_two);

}  // namespace npu_ops
