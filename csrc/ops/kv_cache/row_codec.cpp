#include "ops/kv_cache/row_codec.h"

#include <algorithm>
#include <vector>

#include "core/huge_pages.h"
#include "core/parallel.h"
#include "core/scratch.h"

namespace npu_ops {
namespace {

constexpr int64_t kValuesPerTask = 1 << 15, kValuesInL1 = 1 << 12;

// Calls visit(first row, rows, room for them in fp32) over all of `values`.
template <class Visit>
void for_each_batch(const Tensor& values, int threads, Visit visit) {
  const int64_t rows = values.shape[0] * values.shape[1], padded = padded_width(values.shape[2]);
  const int64_t per_task = ceil_div(kValuesPerTask, padded),
                per_batch = ceil_div(kValuesInL1, padded);
  std::vector<Scratch<float>> rooms(threads);
  parallel_for(ceil_div(rows, per_task), threads, [&](int64_t task, int worker) {
    float* const room = rooms[worker].reserve(per_batch * padded);
    const int64_t end = lesser(rows, (task + 1) * per_task);
    for (int64_t first = task * per_task; first < end; first += per_batch) {
      visit(first, lesser(per_batch, end - first), room);
    }
  });
}

}  // namespace

void encode_rows(const Kernels& kernels, const Tensor& values, FormatId codec, char* rows,
                 int threads) {
  const int64_t heads = values.shape[1], width = values.shape[2], padded = padded_width(width);
  const RowFormat format{codec, width};
  for_each_batch(values, threads, [&](int64_t first, int64_t count, float* room) {
    for (int64_t i = 0; i < count; ++i) {
      const char* const row = values.at((first + i) / heads, (first + i) % heads);
      kernels.widen(row, values.stride[2], values.dtype, width, room + i * padded);
      std::fill(room + i * padded + width, room + (i + 1) * padded, 0.0f);
    }
    if (!kernels.attention.encode_rows(format, room, count, rows + first * row_bytes(format))) {
      throw OutOfRange("a value has no encoding");
    }
  });
}

void decode_rows(const Kernels& kernels, const char* rows, FormatId codec, const Tensor& values,
                 int threads) {
  const RowFormat format{codec, values.shape[2]};
  const int64_t decoded_bytes = format.width * item_bytes(values.dtype);
  prefer_huge_pages(values);
  for_each_batch(values, threads, [&](int64_t first, int64_t count, float* room) {
    std::fill(room + format.width, room + padded_width(format.width), 0.0f);
    for (int64_t row = first; row < first + count; ++row) {
      kernels.attention.decode_row(format, rows + row * row_bytes(format), room);
      kernels.attention.narrow(room, format.width, values.dtype, values.data + row * decoded_bytes);
    }
  });
}

}  // namespace npu_ops
