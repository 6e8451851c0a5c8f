// The canonical form of npu_ops/batch.py: which keys each query sees, and where they are stored.
#pragma once

#include <algorithm>
#include <vector>

#include "core/tensor.h"

namespace npu_ops {

// How a tensor [outer, inner, ...] holds the requests' tokens. With a table, outer is the page.
// If packed, outer is 1 and the requests follow each other. Otherwise outer is the request.
struct Placement {
  Tensor lens;   // [requests]; if absent, all of inner
  Tensor table;  // [requests, pages], optional
  bool packed = false;
};

struct BatchLayout {
  int64_t requests;
  Placement queries, keys;
  bool causal;
  Tensor key_ranges;    // [outer, inner, 2], optional
  int64_t ratio = 1;    // the tokens that keys.lens counts for each key
  int64_t window = -1;  // if not negative, a query sees only this many keys, the last ones
};

// Each throws OutOfRange. The second checks the pages that hold a request's positions [start, end).
int64_t checked_length(const Placement& placement, int64_t request, int64_t most);
void check_pages(const Tensor& table, int64_t request, const Tensor& pool, int64_t start,
                 int64_t end, int64_t least_page = 0);

// A query that sees the keys [start, end) of its request; none if start == end.
struct Row {
  int64_t request = 0, start = 0, end = 0;
  int64_t keys = -1;  // all that the request has; -1 for padding

  int64_t count() const { return end - start; }
};

// A checked layout. Building it throws OutOfRange for a bad length, range or page id.
class Batch {
 public:
  Batch(const BatchLayout& layout, const Tensor& query, const Tensor& key);

  // One for each slot of the query tensor, padding included.
  const std::vector<Row>& rows() const { return rows_; }

  // Calls visit(outer, inner, count) for each stretch of a request's keys [start, end) that lies
  // together in the key tensor.
  template <class Visit>
  void for_each_run(int64_t request, int64_t start, int64_t end, Visit visit) const {
    if (!keys_.table.given()) {
      visit(keys_.packed ? 0 : request, key_offsets_[request] + start, end - start);
      return;
    }
    for (int64_t entry = start / page_size_, slot = start % page_size_; start < end; ++entry) {
      // Checked already; clamped in case another thread has changed the table since.
      const int64_t page = std::clamp<int64_t>(keys_.table.integer(request, entry), 0, pages_ - 1);
      const int64_t count = std::min(page_size_ - slot, end - start);
      visit(page, slot, count);
      start += count;
      slot = 0;
    }
  }

  struct Slot {
    int64_t outer, inner;
  };
  Slot locate(int64_t request, int64_t position) const {
    Slot slot{};
    for_each_run(request, position, position + 1, [&](int64_t outer, int64_t inner, int64_t) {
      slot = {outer, inner};
    });
    return slot;
  }

 private:
  Placement keys_;
  int64_t pages_, page_size_;
  std::vector<int64_t> key_offsets_;
  std::vector<Row> rows_;
};

// Calls visit(position, its address in `other`) for one row of `indices`, over all heads.
template <class Visit>
void for_each_position(const Tensor& indices, const Tensor& other, int64_t row, Visit visit) {
  const int64_t outer = row / indices.shape[1], inner = row % indices.shape[1];
  for (int64_t head = 0; head < indices.shape[2]; ++head) {
    const char* const positions = indices.at(outer, inner, head);
    char* const items = other.at(outer, inner, head);
    for (int64_t i = 0; i < indices.shape[3]; ++i) {
      visit(indices.integer_at(positions + i * indices.stride[3]), items + i * other.stride[3]);
    }
  }
}

}  // namespace npu_ops
