// Reads a tile of selected rows from one tensor of each source, in place where its layout allows.
#pragma once

#include "core/scratch.h"
#include "kernels/interface.h"
#include "ops/batch.h"

namespace npu_ops {

struct Selected {
  Batch::Slot slot;
  int source;
};

// A tensor of each source. They have the same dtype and last axis.
struct PerSource {
  const Tensor *first, *second;

  const Tensor& of(const Selected& row) const { return row.source ? *second : *first; }
  const char* at(const Selected& row, int64_t head) const {
    return of(row).at(row.slot.outer, row.slot.inner, head);
  }
};

class SelectedRows {
 public:
  // `values` is [outer, inner, heads, width], and `scales`, for codes, [outer, inner, heads,
  // groups].
  SelectedRows(const Kernels& kernels, PerSource values, PerSource scales);

  RowFormat format() const { return format_; }
  // The channels that share a scale, if these are int8 rows in whole blocks; otherwise 0.
  int64_t int8_group_width() const {
    return format_.id == FormatId::kInt8 && group_width_ % kBlockChannels == 0 ? group_width_ : 0;
  }
  // Takes 2 * kTileKeys slots: the tile's, then those to prefetch. Valid until the next call.
  TileRows tile(const Selected* slots, int64_t head);

 private:
  const float* scales_of(const Selected& row, int64_t head);
  void gather_scales(const Selected* slots, int64_t head);
  void copy_as_floats(const Selected* slots, int64_t head);

  const Kernels& kernels_;
  const PerSource values_, scales_;
  const int64_t groups_, group_width_;  // no groups if there are no scales
  const bool in_place_;
  const RowFormat format_;
  const char *starts_[2 * kTileKeys], *upcoming_scales_[kTileKeys];
  Scratch<float> floats_, group_scales_;
  Scratch<char> codes_;
};

}  // namespace npu_ops
