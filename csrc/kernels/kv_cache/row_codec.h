// Encodes and decodes cached rows, with the same bits on every instruction set.
#pragma once

#include "formats/turbo_quant.h"

namespace npu_ops {
namespace {

NPU_OPS_INLINE I32 round_half_away(F32 value) {
  const I32 whole = __builtin_convertvector(value, I32);
  const F32 rest = value - __builtin_convertvector(whole, F32);
  return whole + __builtin_convertvector(rest + rest, I32);
}

bool encode_int8(float* values, int64_t width, char* out) {
  const int64_t padded = padded_width(width);
  for (int64_t i = width; i < padded; ++i) values[i] = values[0];
  F32 high = splat(values[0]), negated_low = -high, zeros{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const F32 x = load<F32>(values + i);
    high = larger(high, x);
    negated_low = larger(negated_low, -x);
    zeros += x - x;  // NaN unless x is finite
  }
  const float low = -spread_largest<1>(negated_low)[0];
  const float range = spread_largest<1>(high)[0] - low + 0.0f;  // never -0.0
  const float scale = range / 255, bias = low + 128 * range / 255;
  if (largest_lane((zeros != zeros) & 1) || bias - bias != 0) return false;

  typedef int8_t Codes __attribute__((vector_size(kLanes)));
  for (int64_t i = 0; i < width; i += kLanes) {
    const F32 steps = range == 0 ? F32{} : (load<F32>(values + i) - low) / range * 255.0f - 128.0f;
    const Codes codes = __builtin_convertvector(round_half_away(steps), Codes);
    if (i + kLanes <= width) {
      store(out + i, codes);
    } else {
      std::memcpy(out + i, &codes, width - i);
    }
  }
  store(out + width, scale);
  store(out + width + 4, bias);
  return true;
}

void decode_int8(const char* row, int64_t width, float* out) {
  const float scale = load<float>(row + width), bias = load<float>(row + width + 4);
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes)
    store(out + i, Int8Code::value(load_bytes(row + i)) * scale + bias);
  for (; i < width; ++i) out[i] = load<int8_t>(row + i) * scale + bias;
}

bool encode_rows(RowFormat format, float* values, int64_t count, char* out) {
  const int64_t padded = padded_width(format.width), blocks = count * padded / kBlockChannels;
  if (format.id == FormatId::kTq3) return TurboQuant<3>::encode(values, blocks, out);
  if (format.id == FormatId::kTq4) return TurboQuant<4>::encode(values, blocks, out);
  for (int64_t row = 0; row < count; ++row) {
    if (!encode_int8(values + row * padded, format.width, out + row * row_bytes(format)))
      return false;
  }
  return true;
}

void decode_cached_row(RowFormat format, const char* row, float* out) {
  const int64_t blocks = ceil_div(format.width, kBlockChannels);
  if (format.id == FormatId::kTq3) return TurboQuant<3>::decode(row, blocks, out);
  if (format.id == FormatId::kTq4) return TurboQuant<4>::decode(row, blocks, out);
  decode_int8(row, format.width, out);
}

// Reads `values` up to a whole block.
void narrow(const float* values, int64_t count, DType dtype, char* out) {
  if (dtype == DType::kFloat32) return void(std::memcpy(out, values, 4 * count));
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const F32 a = load<F32>(values + i), b = load<F32>(values + i + kLanes);
    const U16 halves = dtype == DType::kFloat16 ? low_halves(to_float16(a), to_float16(b))
                                                : low_halves(to_bfloat16(a), to_bfloat16(b));
    if (i + 2 * kLanes <= count) {
      store(out + 2 * i, halves);
    } else {
      std::memcpy(out + 2 * i, &halves, 2 * (count - i));
    }
  }
}

}  // namespace
}  // namespace npu_ops
