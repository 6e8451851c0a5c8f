#include "ops/kv_cache/cache_writers.h"

#include <algorithm>
#include <cfloat>

#include "core/parallel.h"

namespace npu_ops {
namespace {

constexpr float kLeastPeak = 1e-4f;

uint8_t exponent_of(float power_of_two) {
  uint32_t bits;
  std::memcpy(&bits, &power_of_two, sizeof bits);
  return bits >> 23;
}

// From one token's [heads][width] with these strides.
void copy_to_slot(const char* source, int64_t head_stride, int64_t item_stride, const Tensor& cache,
                  int64_t slot) {
  const int64_t bytes = item_bytes(cache.dtype), width = cache.shape[3];
  for (int64_t head = 0; head < cache.shape[2]; ++head, source += head_stride) {
    char* const target = cache.at(slot / cache.shape[1], slot % cache.shape[1], head);
    if (item_stride == bytes && cache.stride[3] == bytes) {
      std::copy_n(source, width * bytes, target);
    } else {
      for (int64_t i = 0; i < width; ++i)
        std::copy_n(source + i * item_stride, bytes, target + i * cache.stride[3]);
    }
  }
}

void copy_to_slot(const char* contiguous, const Tensor& cache, int64_t slot) {
  const int64_t bytes = item_bytes(cache.dtype);
  copy_to_slot(contiguous, cache.shape[3] * bytes, bytes, cache, slot);
}

}  // namespace

std::vector<int64_t> checked_slots(const Tensor& slots, const Tensor& cache) {
  std::vector<int64_t> checked(slots.shape[0]);
  for (size_t token = 0; token < checked.size(); ++token) {
    const int64_t slot = checked[token] = slots.integer(token);
    if (slot < -1 || slot >= cache.shape[0] * cache.shape[1])
      throw OutOfRange("a slot is out of range");
  }
  return checked;
}

RowConverter::RowConverter(const Kernels& kernels, DType dtype, int64_t width, int64_t groups,
                           bool power_of_two)
    : kernels_(kernels),
      dtype_(dtype),
      width_(width),
      groups_(groups),
      rule_{false,     dtype == DType::kInt8 ? 127.0f : 448.0f, FLT_MAX, false, power_of_two,
            kLeastPeak} {}

const float* RowConverter::convert(const float* rows, int64_t count, char* out,
                                   const char* upcoming) {
  if (item_bytes(dtype_) > 1) {
    kernels_.attention.narrow(rows, count * width_, dtype_, out);
    return nullptr;
  }
  // `narrow` reads the scales up to a whole block.
  const int64_t each = padded_width(count * groups_);
  float* const first = per_block_.reserve(5 * each);
  std::fill_n(first, 2 * each, 0.0f);
  if (dtype_ == DType::kUInt8) {
    kernels_.mxfp4.encode(rows, count * groups_, out, first);
    return first;
  }
  const BlockArrays blocks{first, first + each, first + 2 * each, first + 3 * each,
                           first + 4 * each};
  const char* const values = reinterpret_cast<const char*>(rows);
  const BlockTile tile{values,         upcoming, DType::kFloat32, 0, 1,
                       count * width_, 1,        width_ / groups_};
  kernels_.measure_blocks(tile, blocks.peaks);
  kernels_.scale_blocks(rule_, blocks, count * groups_);
  kernels_.encode_blocks(tile, rule_, blocks, {out, dtype_, 0});
  return blocks.scales;
}

void RowConverter::write(const float* rows, const Tensor& cache, const Tensor& scale_cache,
                         int64_t slot) {
  const int64_t heads = cache.shape[2];
  char* const converted = converted_.reserve(heads * width_ * sizeof(float));
  const float* const scales = convert(rows, heads, converted, converted);
  copy_to_slot(converted, cache, slot);
  if (!scales) return;
  if (scale_cache.dtype == DType::kE8M0) {
    std::transform(scales, scales + heads * groups_, converted, exponent_of);
  } else {
    kernels_.attention.narrow(scales, heads * groups_, scale_cache.dtype, converted);
  }
  copy_to_slot(converted, scale_cache, slot);
}

PackedWriter::PackedWriter(const Kernels& kernels, const StoredRows& cache, bool power_of_two)
    : cache_(cache),
      values_(kernels, cache.values.dtype, cache.value_width(), cache.scales.shape[3],
              power_of_two),
      rope_(kernels, cache.rope.dtype, cache.rope.shape[3], 0, false) {}

void PackedWriter::write(const float* row, int64_t slot) {
  values_.write(row, cache_.values, cache_.scales, slot);
  if (cache_.rope.given())
    rope_.write(row + cache_.values.shape[2] * cache_.value_width(), cache_.rope, {}, slot);
}

void write_cache(const Tensor& cache, const Tensor& slots, const Tensor& rows) {
  const std::vector<int64_t> targets = checked_slots(slots, cache);
  for (size_t token = 0; token < targets.size(); ++token) {
    if (targets[token] >= 0)
      copy_to_slot(rows.at(token), rows.stride[1], rows.stride[2], cache, targets[token]);
  }
}

void write_packed_cache(const Kernels& kernels, const StoredRows& cache, const Tensor& slots,
                        const Tensor& rows, bool power_of_two) {
  const std::vector<int64_t> targets = checked_slots(slots, cache.values);
  const int64_t heads = rows.shape[1], stride = rows.stride[2];
  const int64_t split = cache.value_width(), rope = cache.rope.shape[3];
  // One task, so that a slot named twice gets one row whole.
  parallel_for(1, 1, [&](int64_t, int) {
    PackedWriter writer(kernels, cache, power_of_two);
    std::vector<float> row(heads * cache.width() + kBlockChannels);
    for (size_t token = 0; token < targets.size(); ++token) {
      if (targets[token] < 0) continue;
      for (int64_t head = 0; head < heads; ++head) {
        const char* const source = rows.at(token, head);
        kernels.widen(source, stride, rows.dtype, split, &row[head * split]);
        if (rope == 0) continue;
        kernels.widen(source + split * stride, stride, rows.dtype, rope,
                      &row[heads * split + head * rope]);
      }
      writer.write(row.data(), targets[token]);
    }
  });
}

}  // namespace npu_ops
