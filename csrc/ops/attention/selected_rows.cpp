#include "ops/attention/selected_rows.h"

namespace npu_ops {

SelectedRows::SelectedRows(const Kernels& kernels, const Tensor& values, const Tensor& scales)
    : kernels_(kernels),
      values_(values),
      scales_(scales),
      group_width_(values.shape[3] / (scales.given() ? scales.shape[3] : 1)),
      in_place_(values.stride[3] == item_bytes(values.dtype) &&
                (group_width_ == values.shape[3] || group_width_ % kBlockChannels == 0)),
      format_{in_place_ ? format_of(values.dtype) : FormatId::kFloat32, values.shape[3]} {}

TileRows SelectedRows::tile(const Batch::Slot* slots, int64_t head) {
  for (int i = 0; i < 2 * kTileKeys; ++i)
    starts_[i] = values_.at(slots[i].outer, slots[i].inner, head);
  if (!in_place_) {
    copy_as_floats(slots, head);
    return {format_, starts_, 0, starts_};
  }
  if (!scales_.given()) return {format_, starts_, 0, starts_ + kTileKeys};
  gather_scales(slots, head);
  return {format_, starts_, 0, starts_ + kTileKeys, floats_.reserve(0), upcoming_scales_};
}

void SelectedRows::gather_scales(const Batch::Slot* slots, int64_t head) {
  const int64_t groups = scales_.shape[3], blocks = ceil_div(group_width_, kBlockChannels);
  float* next = floats_.reserve(kTileKeys * groups * blocks);
  float* const widened = group_scales_.reserve(groups);
  const bool is_plain = scales_.dtype == DType::kFloat32 && scales_.stride[3] == sizeof(float);
  for (int i = 0; i < kTileKeys; ++i) {
    upcoming_scales_[i] = scales_.at(slots[kTileKeys + i].outer, slots[kTileKeys + i].inner, head);
    const char* const stored = scales_.at(slots[i].outer, slots[i].inner, head);
    if (!is_plain) kernels_.widen(stored, scales_.stride[3], scales_.dtype, groups, widened);
    const float* const scales = is_plain ? reinterpret_cast<const float*>(stored) : widened;
    for (int64_t group = 0; group < groups; ++group)
      next = std::fill_n(next, blocks, scales[group]);
  }
}

void SelectedRows::copy_as_floats(const Batch::Slot* slots, int64_t head) {
  const int64_t width = format_.width, stride = values_.stride[3];
  float* row = floats_.reserve(kTileKeys * width);
  for (int i = 0; i < kTileKeys; ++i, row += width) {
    if (scales_.given()) {
      char* const codes = codes_.reserve(width);
      for (int64_t channel = 0; channel < width; ++channel)
        codes[channel] = starts_[i][channel * stride];
      float* const scales = group_scales_.reserve(scales_.shape[3]);
      kernels_.widen(scales_.at(slots[i].outer, slots[i].inner, head), scales_.stride[3],
                     scales_.dtype, scales_.shape[3], scales);
      kernels_.decode_row({codes, values_.dtype, width, group_width_, scales}, DType::kFloat32,
                          reinterpret_cast<char*>(row));
    } else {
      kernels_.widen(starts_[i], stride, values_.dtype, width, row);
    }
    starts_[i] = reinterpret_cast<const char*>(row);
  }
}

}  // namespace npu_ops
