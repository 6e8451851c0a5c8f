// Writes rows into a paged cache [pages, page size, heads, width], skipping slot -1. Shapes and
// dtypes are the caller's to check; a bad slot throws OutOfRange before any write.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "kernels/interface.h"
#include "ops/kv_cache/stored_rows.h"

namespace npu_ops {

// A copy, so that what was checked is what is used.
std::vector<int64_t> checked_slots(const Tensor& slots, const Tensor& cache);

// Turns fp32 rows into a cache's dtype: 8-bit or MXFP4 codes by DeepSeek's rules, or floats.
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

// Writes all parts of a row.
class PackedWriter {
 public:
  PackedWriter(const Kernels& kernels, const StoredRows& cache, bool power_of_two);

  // `row` holds every head's values, then every head's rope part, and then a block of slack.
  void write(const float* row, int64_t slot);

 private:
  const StoredRows& cache_;
  RowConverter values_, rope_;
};

// `rows` is [tokens, heads, width].
void write_cache(const Tensor& cache, const Tensor& slots, const Tensor& rows);
void write_packed_cache(const Kernels& kernels, const StoredRows& cache, const Tensor& slots,
                        const Tensor& rows, bool power_of_two);

}  // namespace npu_ops
