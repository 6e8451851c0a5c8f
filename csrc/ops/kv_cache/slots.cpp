#include "ops/kv_cache/slots.h"

#include "core/numbers.h"
#include "core/parallel.h"

namespace npu_ops {

constexpr int64_t kSlotsPerTask = 1 << 14;

void positions_to_slots(const Placement& queries, const Tensor& indices, const Tensor& block_table,
                        int64_t page_size, const Tensor& slots, int threads) {
  const Batch batch({block_table.shape[0], queries, {}, false, {}}, indices, Tensor{});
  const int64_t rows = batch.rows().size(), capacity = block_table.shape[1] * page_size;
  const int64_t rows_per_task = ceil_div(kSlotsPerTask, indices.shape[2] * indices.shape[3] + 1);
  parallel_for(ceil_div(rows, rows_per_task), threads, [&](int64_t task, int) {
    for (int64_t i = task * rows_per_task; i < lesser(rows, (task + 1) * rows_per_task); ++i) {
      const Row row = batch.rows()[i];
      for_each_position(indices, slots, i, [&](int64_t position, char* out) {
        int64_t& slot = *reinterpret_cast<int64_t*>(out) = -1;
        if (row.keys < 0 || position == -1) return;
        if (position < 0 || position >= capacity) throw OutOfRange("a position is out of range");
        // The capacity fits 32 bits, whose division is several times faster.
        const uint32_t entry = uint32_t(position) / uint32_t(page_size);
        const int64_t page = block_table.integer(row.request, entry);
        if (page < 0 || page > INT32_MAX) throw OutOfRange("a page is out of range");
        slot = (page - entry) * page_size + position;
      });
    }
  });
}

}  // namespace npu_ops
