// Reads a cached row as fp32 vectors, in any codec. TQ rows stay in their rotated basis.
#pragma once

#include "kernels/turbo_quant.h"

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

// The codes alone, for callers that apply a row's scale and bias to something smaller.
struct Int8CodeReader : Int8Reader {
  template <int Count>
  static NPU_OPS_INLINE void read(const char* row, int64_t, int64_t channel, F32* out) {
    NPU_OPS_UNROLL
    for (int v = 0; v < Count; ++v)
      out[v] = Int8Code::value(load_bytes(row + channel + v * kLanes));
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

template <class Int8 = Int8Reader, class Visit>
NPU_OPS_INLINE void with_reader(Codec codec, Visit visit) {
  switch (codec) {
    case Codec::kFloat32:
      return visit(PlainReader<4, load_floats>{});
    case Codec::kFloat16:
      return visit(PlainReader<2, load_halves>{});
    case Codec::kBFloat16:
      return visit(PlainReader<2, load_bfloats>{});
    case Codec::kInt8:
      return visit(Int8{});
    case Codec::kTq3:
      return visit(TqReader<3>{});
    case Codec::kTq4:
      return visit(TqReader<4>{});
  }
}

NPU_OPS_INLINE void prefetch_to_l2(const char* address) { __builtin_prefetch(address, 0, 2); }

template <class Reader>
void stage_with(const TileRows& tile, int64_t count, float* out, int64_t stride) {
  constexpr int kItemBytes = Reader::kItemBytes;
  const int64_t width = tile.format.width, bytes = row_bytes(tile.format);
  const int64_t rest = kItemBytes ? width % kBlockChannels : 0;
  for (int64_t i = 0; i < ceil_div(count, 16) * 16; ++i, out += stride) {
    const char* const row = tile.starts[i] + tile.offset;
    for (int64_t byte = 0; byte < bytes; byte += 64) prefetch_to_l2(tile.upcoming[i] + byte);
    prefetch_to_l2(tile.upcoming[i] + bytes - 1);
    F32 block[kBlockVectors];
    for (int64_t channel = 0; channel < width - rest; channel += kBlockChannels) {
      Reader::template read<kBlockVectors>(row, width, channel, block);
      NPU_OPS_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) store(out + channel + v * kLanes, block[v]);
    }
    if (rest) {
      // As a row of one whole block, with whatever follows the items.
      char last[kBlockChannels * kItemBytes + 8] = {};
      std::memcpy(last, row + (width - rest) * kItemBytes, rest * kItemBytes);
      std::memcpy(last + kBlockChannels * kItemBytes, row + width * kItemBytes,
                  bytes - width * kItemBytes);
      Reader::template read<kBlockVectors>(last, kBlockChannels, 0, block);
      for (int v = 0; v < kBlockVectors; ++v) {
        const I32 channels = lane_numbers() + v * kLanes;
        store(out + width - rest + v * kLanes, channels < int32_t(rest) ? block[v] : F32{});
      }
    }
  }
}

void stage(const TileRows& tile, int64_t count, float* out, int64_t stride) {
  with_reader(tile.format.codec,
              [&](auto reader) { stage_with<decltype(reader)>(tile, count, out, stride); });
}

}  // namespace
}  // namespace npu_ops
