#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

// Spreads the next tile's loads over this one's products. At once, they would wait for each other.
class LinePrefetcher {
 public:
  LinePrefetcher(const StagedTile& tile, int64_t products)
      : next_(tile.upcoming),
        end_(next_ + tile.upcoming_count),
        rate_((tile.upcoming_count << 16) / products) {}

  struct Lines {
    const char* const* addresses;
    int64_t count;
  };
  // Returns the share of `products`.
  NPU_OPS_INLINE Lines take(int64_t products, int64_t most) {
    const int64_t count = lesser(lesser(end_ - next_, most), (products * rate_ >> 16) + 1);
    return {(next_ += count) - count, count};
  }

 private:
  const char* const* next_;
  const char* const* const end_;
  const int64_t rate_;  // in lines for 2^16 products
};

}  // namespace
}  // namespace npu_ops
