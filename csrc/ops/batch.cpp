#include "ops/batch.h"

namespace npu_ops {
namespace {

int64_t checked_length(const Placement& placement, int64_t request, int64_t room) {
  const int64_t length = placement.lens.given() ? placement.lens.integer(request) : room;
  if (length < 0 || length > room) throw OutOfRange("a length is out of range");
  return length;
}

}  // namespace

Batch::Batch(const BatchLayout& layout, const Tensor& query, const Tensor& key)
    : keys_(layout.keys),
      pages_(key.shape[0]),
      page_size_(key.shape[1]),
      key_offsets_(layout.requests),
      rows_(query.shape[0] * query.shape[1]) {
  const int64_t query_room = query.shape[1];
  const int64_t key_room = keys_.table.given() ? keys_.table.shape[1] * page_size_ : key.shape[1];
  int64_t query_offset = 0, key_offset = 0;  // stay 0 unless packed

  for (int64_t request = 0; request < layout.requests; ++request) {
    const int64_t queries = checked_length(layout.queries, request, query_room - query_offset);
    const int64_t keys = checked_length(keys_, request, key_room - key_offset);
    if (keys_.table.given()) check_pages(request, keys);
    key_offsets_[request] = key_offset;

    const int64_t outer = layout.queries.packed ? 0 : request;
    for (int64_t token = 0; token < queries; ++token) {
      const int64_t inner = query_offset + token;
      int64_t start = 0, end = layout.causal ? keys - queries + token + 1 : keys;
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

void Batch::check_pages(int64_t request, int64_t length) const {
  for (int64_t entry = 0; entry * page_size_ < length; ++entry) {
    const int64_t page = keys_.table.integer(request, entry);
    if (page < 0 || page >= pages_) throw OutOfRange("a page id is outside the cache");
  }
}

}  // namespace npu_ops
