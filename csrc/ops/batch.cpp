#include "ops/batch.h"

namespace npu_ops {

int64_t checked_length(const Placement& placement, int64_t request, int64_t most) {
  const int64_t length = placement.lens.given() ? placement.lens.integer(request) : most;
  if (length < 0 || length > most) throw OutOfRange("a length is out of range");
  return length;
}

void check_pages(const Tensor& table, int64_t request, const Tensor& pool, int64_t start,
                 int64_t end, int64_t least_page) {
  if (start >= end) return;
  for (int64_t entry = start / pool.shape[1]; entry * pool.shape[1] < end; ++entry) {
    const int64_t page = table.integer(request, entry);
    if (page < least_page || page >= pool.shape[0])
      throw OutOfRange("a page id is outside the cache");
  }
}

Batch::Batch(const BatchLayout& layout, const Tensor& query, const Tensor& key)
    : keys_(layout.keys),
      pages_(key.shape[0]),
      page_size_(key.shape[1]),
      key_offsets_(layout.requests),
      rows_(query.shape[0] * query.shape[1]) {
  const int64_t query_room = query.shape[1], ratio = layout.ratio;
  const int64_t key_room = keys_.table.given() ? keys_.table.shape[1] * page_size_ : key.shape[1];
  int64_t query_offset = 0, key_offset = 0;  // stay 0 unless packed

  for (int64_t request = 0; request < layout.requests; ++request) {
    const int64_t queries = checked_length(layout.queries, request, query_room - query_offset);
    const int64_t tokens = checked_length(keys_, request, (key_room - key_offset + 1) * ratio - 1);
    const int64_t keys = tokens / ratio;
    const auto end_for = [&](int64_t token) {
      return layout.causal ? (tokens - queries + token + 1) / ratio : keys;
    };
    const auto start_for = [&](int64_t end) {
      return layout.window < 0 ? 0 : std::max<int64_t>(end - layout.window, 0);
    };
    if (keys_.table.given()) check_pages(keys_.table, request, key, start_for(end_for(0)), keys);
    key_offsets_[request] = key_offset;

    const int64_t outer = layout.queries.packed ? 0 : request;
    for (int64_t token = 0; token < queries; ++token) {
      const int64_t inner = query_offset + token;
      int64_t end = end_for(token), start = start_for(end);
      if (layout.key_ranges.given()) {
        start = layout.key_ranges.integer(outer, inner, 0);
        const int64_t stop = layout.key_ranges.integer(outer, inner, 1);
        if (start < 0 || stop < 0) throw OutOfRange("a key range is negative");
        end = std::min(end, stop);
      }
      if (start >= end) start = end = 0;
      rows_[outer * query_room + inner] = {request, start, end, keys};
    }
    if (layout.queries.packed) query_offset += queries;
    if (keys_.packed) key_offset += keys;
  }
}

}  // namespace npu_ops
