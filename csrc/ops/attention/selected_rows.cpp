#include "ops/attention/selected_rows.h"

namespace npu_ops {
namespace {

bool has_adjacent_channels(const Tensor* rows) {
  return rows->stride[3] == item_bytes(rows->dtype);
}

}  // namespace

SelectedRows::SelectedRows(const Kernels& kernels, PerSource values, PerSource scales)
    : kernels_(kernels),
      values_(values),
      scales_(scales),
      groups_(scales.first->shape[3]),
      group_width_(values.first->shape[3] / greater(groups_, 1)),
      in_place_(has_adjacent_channels(values.first) && has_adjacent_channels(values.second) &&
                (groups_ <= 1 || group_width_ % kBlockChannels == 0)),
      format_{in_place_ ? format_of(values.first->dtype) : FormatId::kFloat32,
              values.first->shape[3]} {}

TileRows SelectedRows::tile(const Selected* slots, int64_t head) {
  for (int i = 0; i < 2 * kTileKeys; ++i) starts_[i] = values_.at(slots[i], head);
  if (!in_place_) {
    copy_as_floats(slots, head);
    return {format_, starts_, 0, starts_};
  }
  if (groups_ == 0) return {format_, starts_, 0, starts_ + kTileKeys};
  gather_scales(slots, head);
  return {format_, starts_, 0, starts_ + kTileKeys, floats_.reserve(0), upcoming_scales_};
}

const float* SelectedRows::scales_of(const Selected& row, int64_t head) {
  const Tensor& scales = scales_.of(row);
  const char* const stored = scales_.at(row, head);
  if (scales.dtype == DType::kFloat32 && has_adjacent_channels(&scales))
    return reinterpret_cast<const float*>(stored);
  float* const widened = group_scales_.reserve(groups_);
  kernels_.widen(stored, scales.stride[3], scales.dtype, groups_, widened);
  return widened;
}

void SelectedRows::gather_scales(const Selected* slots, int64_t head) {
  const int64_t blocks = ceil_div(group_width_, kBlockChannels);
  float* next = floats_.reserve(kTileKeys * groups_ * blocks);
  for (int i = 0; i < kTileKeys; ++i) {
    upcoming_scales_[i] = scales_.at(slots[kTileKeys + i], head);
    const float* const scales = scales_of(slots[i], head);
    for (int64_t group = 0; group < groups_; ++group)
      next = std::fill_n(next, blocks, scales[group]);
  }
}

void SelectedRows::copy_as_floats(const Selected* slots, int64_t head) {
  const int64_t width = format_.width;
  float* row = floats_.reserve(kTileKeys * width);
  for (int i = 0; i < kTileKeys; ++i, row += width) {
    const Tensor& values = values_.of(slots[i]);
    if (groups_ > 0) {
      char* const codes = codes_.reserve(width);
      for (int64_t channel = 0; channel < width; ++channel)
        codes[channel] = starts_[i][channel * values.stride[3]];
      kernels_.decode_row({codes, values.dtype, width, group_width_, scales_of(slots[i], head)},
                          DType::kFloat32, reinterpret_cast<char*>(row));
    } else {
      kernels_.widen(starts_[i], values.stride[3], values.dtype, width, row);
    }
    starts_[i] = reinterpret_cast<const char*>(row);
  }
}

}  // namespace npu_ops
