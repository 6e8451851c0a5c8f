// The formats that keys and values are stored in. npu_ops/formats/keys.py holds the same table.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace npu_ops {

// In the order of kKeyFormats.
enum class FormatId {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8Affine,
  kTq3,
  kTq4,
  kInt8,
  kFloat8,
  kMxfp4
};

struct KeyFormat {
  const char* name;
  DType storage;
  int bits;           // of one value
  int scale_group;    // values that share a scale, a power of two; 0 if the format does not fix it
  DType scale_dtype;  // kNone if the format does not fix it
  int inline_scales;  // for each group, stored in the row itself; 0 if scales lie elsewhere
};

static constexpr KeyFormat kKeyFormats[] = {
    {"float32", DType::kFloat32, 32, 0, DType::kNone, 0},
    {"float16", DType::kFloat16, 16, 0, DType::kNone, 0},
    {"bfloat16", DType::kBFloat16, 16, 0, DType::kNone, 0},
    {"int8_affine", DType::kUInt8, 8, 0, DType::kFloat32, 2},
    {"tq3", DType::kUInt8, 3, 32, DType::kFloat16, 1},
    {"tq4", DType::kUInt8, 4, 32, DType::kFloat16, 1},
    {"int8", DType::kInt8, 8, 0, DType::kNone, 0},
    {"float8_e4m3fn", DType::kFloat8, 8, 0, DType::kNone, 0},
    {"mxfp4", DType::kUInt8, 4, 32, DType::kE8M0, 0},
};
constexpr int kFormatCount = sizeof kKeyFormats / sizeof *kKeyFormats;

// One head's key or value.
struct RowFormat {
  FormatId id;
  int64_t width;
};

static constexpr int64_t row_bytes(RowFormat row) {
  const KeyFormat& format = kKeyFormats[static_cast<int>(row.id)];
  const int group = format.scale_group;
  const int64_t groups = group ? (row.width + group - 1) >> __builtin_ctz(group) : 1;
  const int64_t values = group ? groups * group : row.width;
  return ((values * format.bits + 7) >> 3) +
         groups * format.inline_scales * item_bytes(format.scale_dtype);
}

// The format of a tensor that holds one value in each item.
static constexpr FormatId format_of(DType dtype) {
  int index = 0;
  while (index + 1 < kFormatCount && kKeyFormats[index].storage != dtype) ++index;
  return static_cast<FormatId>(index);
}

}  // namespace npu_ops
