// Reads a cached row as fp32 vectors, in any codec. TQ rows stay in their rotated basis.
#pragma once

#include "formats/turbo_quant.h"

namespace npu_ops {
namespace {

// Each reader's read<Count>(row, width, channel, out) gives Count vectors from `channel` on. They
// lie within one block, or are whole blocks.

template <int ItemBytes, F32 Load(const char*)>
struct PlainReader {
  static constexpr int kItemBytes = ItemBytes, kMostBlockBytes = kBlockChannels * ItemBytes;

  template <int Count>
  static NPU_OPS_INLINE void read(const char* row, int64_t, int64_t channel, F32* out) {
    NPU_OPS_UNROLL
    for (int v = 0; v < Count; ++v) out[v] = Load(row + (channel + v * kLanes) * ItemBytes);
  }
};

NPU_OPS_INLINE F32 load_floats(const char* items) { return load<F32>(items); }
NPU_OPS_INLINE F32 load_bfloats(const char* items) { return (F32)(load_shorts(items) << 16); }

struct Int8Reader {
  static constexpr int kItemBytes = 1, kMostBlockBytes = kBlockChannels + 8;

  template <int Count>
  static NPU_OPS_INLINE void read(const char* row, int64_t width, int64_t channel, F32* out) {
    const F32 scale = splat(load<float>(row + width)), bias = splat(load<float>(row + width + 4));
    NPU_OPS_UNROLL
    for (int v = 0; v < Count; ++v) {
      out[v] = add_product(bias, Int8Code::value(load_bytes(row + channel + v * kLanes)), scale);
    }
  }
};

// The codes alone, for callers that apply the scales themselves.
struct Int8CodeReader : Int8Reader {
  template <int Count>
  static NPU_OPS_INLINE void read(const char* row, int64_t, int64_t channel, F32* out) {
    NPU_OPS_UNROLL
    for (int v = 0; v < Count; ++v)
      out[v] = Int8Code::value(load_bytes(row + channel + v * kLanes));
  }
};

struct Float8CodeReader : Int8Reader {
  template <int Count>
  static NPU_OPS_INLINE void read(const char* row, int64_t, int64_t channel, F32* out) {
    typedef uint8_t Codes __attribute__((vector_size(2 * kLanes)));
    NPU_OPS_UNROLL
    for (int v = 0; v < Count; v += 2) {
      const U16 codes = __builtin_convertvector(load<Codes>(row + channel + v * kLanes), U16);
      const U32 halves = high_e4m3_bytes_as_halves(codes << 8);
      out[v] = load_halves(reinterpret_cast<const char*>(&halves)) * 256.0f;
      out[v + 1] = load_halves(reinterpret_cast<const char*>(&halves) + 2 * kLanes) * 256.0f;
    }
  }
};

template <int Bits>
struct TqReader {
  static constexpr int kItemBytes = 0;  // its rows are always whole blocks
  static constexpr int kMostBlockBytes = TurboQuant<Bits>::kBlockBytes;

  template <int Count>
  static NPU_OPS_INLINE void read(const char* row, int64_t, uint64_t channel, F32* out) {
    using Tq = TurboQuant<Bits>;
    const char* const first = row + channel / kBlockChannels * Tq::kBlockBytes;
    const int skipped =
        Count < kBlockVectors ? channel % kBlockChannels / (Count * kLanes) * Count : 0;
    NPU_OPS_UNROLL
    for (int v = 0; v < Count; ++v) {
      const char* const block = first + v / kBlockVectors * Tq::kBlockBytes;
      out[v] = Tq::centroids(block, skipped + v % kBlockVectors) * Tq::size(block);
    }
  }
};

// For any codec but bare codes.
template <class Int8 = Int8Reader, class Visit>
NPU_OPS_INLINE void with_reader(FormatId codec, Visit visit) {
  switch (codec) {
    case FormatId::kFloat32:
      return visit(PlainReader<4, load_floats>{});
    case FormatId::kFloat16:
      return visit(PlainReader<2, load_halves>{});
    case FormatId::kBFloat16:
      return visit(PlainReader<2, load_bfloats>{});
    case FormatId::kInt8Affine:
      return visit(Int8{});
    case FormatId::kTq3:
      return visit(TqReader<3>{});
    default:
      return visit(TqReader<4>{});
  }
}

}  // namespace
}  // namespace npu_ops
