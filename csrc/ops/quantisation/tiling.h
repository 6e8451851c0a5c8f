// Cuts matrices [A, B, rows, columns] into tiles that stay in cache between two passes.
#pragma once

#include <algorithm>

#include "core/numbers.h"
#include "core/tensor.h"

namespace npu_ops {

struct Span {
  int64_t first, count;
};

// A tile along one axis is either whole blocks or a part of one block.
class TiledAxis {
 public:
  TiledAxis(int64_t size, int64_t block, int64_t wanted, bool may_split)
      : size_(size),
        block_(block),
        tile_(may_split && block > wanted ? wanted : block * std::max<int64_t>(1, wanted / block)),
        parts_(ceil_div(block, tile_)),
        count_(ceil_div(size, std::max(block, tile_)) * parts_) {}

  int64_t count() const { return count_; }
  int64_t longest() const { return std::min(tile_, size_); }
  bool splits_blocks() const { return parts_ > 1; }

  // Past the end of a short last block, it is empty.
  Span span(int64_t index) const {
    const int64_t whole = std::max(block_, tile_), base = index / parts_ * whole;
    const int64_t first = std::min(base + index % parts_ * tile_, size_);
    return {first, std::min({first + tile_, base + whole, size_}) - first};
  }

 private:
  int64_t size_, block_, tile_, parts_, count_;
};

struct TilePlace {
  int64_t a, b;
  Span rows, columns;

  char* in(const Tensor& tensor) const {
    return tensor.at(a, b, rows.first) + columns.first * tensor.stride[3];
  }
};

inline bool is_transposed(const Tensor& x) { return x.shape[2] > 1 && x.stride[2] < x.stride[3]; }

class Tiling {
 public:
  // Below this, waking a thread costs more than it saves.
  static constexpr int64_t kTaskItems = 1 << 17;

  // No block is larger than a matrix.
  Tiling(const Tensor& x, int64_t block_rows, int64_t block_columns)
      : matrices_(x.shape[0]),
        inner_matrices_(x.shape[1]),
        interleaved_(x.stride[1] < x.stride[2]),
        columns_(x.shape[3], block_columns,
                 std::clamp<int64_t>(kTallTileItems / block_rows, 128, kTileItems),
                 block_rows * block_columns > kTallTileItems),
        rows_(x.shape[2], block_rows, wanted_rows(x, columns_.longest()),
              block_rows * columns_.longest() > kTallTileItems) {}

  int64_t count() const { return matrices_ * inner_matrices_ * rows_.count() * columns_.count(); }
  int64_t tasks() const { return ceil_div(count(), tiles_per_task()); }
  Span tiles_of(int64_t task) const {
    const int64_t first = task * tiles_per_task();
    return {first, std::min(tiles_per_task(), count() - first)};
  }
  bool splits_blocks() const { return rows_.splits_blocks() || columns_.splits_blocks(); }

  // In the order of memory, where matrices are interleaved as BSND's heads are.
  TilePlace place(int64_t index) const {
    const auto take = [&index](int64_t count) {
      const int64_t digit = index % count;
      index /= count;
      return digit;
    };
    const Span columns = columns_.span(take(columns_.count()));
    int64_t b = interleaved_ ? take(inner_matrices_) : 0;
    const Span rows = rows_.span(take(rows_.count()));
    if (!interleaved_) b = take(inner_matrices_);
    return {index, b, rows, columns};
  }

 private:
  // A tile fits L1. One of tall blocks may need L2 or L3: short rows would stream too slowly.
  static constexpr int64_t kTileItems = 1 << 13, kTallTileItems = 1 << 20;

  // A transposed tile takes a cache line of each column, or the next tile would fetch it again.
  static int64_t wanted_rows(const Tensor& x, int64_t columns) {
    const int64_t least = is_transposed(x) ? std::min<int64_t>(64, kTallTileItems / columns) : 1;
    return std::max({int64_t{1}, least, kTileItems / columns});
  }

  int64_t tiles_per_task() const {
    return ceil_div(kTaskItems, rows_.longest() * columns_.longest());
  }

  int64_t matrices_, inner_matrices_;
  bool interleaved_;
  TiledAxis columns_, rows_;
};

}  // namespace npu_ops
