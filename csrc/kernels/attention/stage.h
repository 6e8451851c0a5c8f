// Decodes a tile's rows into working memory.
#pragma once

#include "kernels/kv_cache/row_reader.h"

namespace npu_ops {
namespace {

struct Float32Writer {
  static constexpr FormatId kFormat = FormatId::kFloat32;
  static constexpr int kBlockWords = kBlockChannels;

  static NPU_OPS_INLINE void write(const F32* block, float* out) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) store(out + v * kLanes, block[v]);
  }
};

// The channels after a row's whole blocks, padded with zeros.
template <class Reader>
NPU_OPS_INLINE void read_rest(const char* row, RowFormat format, F32* block) {
  constexpr int kItemBytes = Reader::kItemBytes;
  const int32_t rest = format.width % kBlockChannels;
  const int64_t end = format.width * kItemBytes;
  // As a row of one whole block, with whatever follows the items.
  char last[kBlockChannels * kItemBytes + 8] = {};
  std::memcpy(last, row + end - rest * kItemBytes, rest * kItemBytes);
  std::memcpy(last + kBlockChannels * kItemBytes, row + end, row_bytes(format) - end);
  Reader::template read<kBlockVectors>(last, kBlockChannels, 0, block);
  for (int v = 0; v < kBlockVectors; ++v)
    block[v] = lane_numbers() + v * kLanes < rest ? block[v] : F32{};
}

template <class Reader, class Writer, bool Scaled>
void stage_with(const TileRows& tile, int64_t count, float* out, int64_t stride) {
  const int64_t width = tile.format.width;
  const int64_t blocks = ceil_div(width, kBlockChannels);
  const int64_t whole_blocks = Reader::kItemBytes ? width / kBlockChannels : blocks;
  const bool as_stored = tile.format.id == Writer::kFormat;
  for (int64_t i = 0; i < ceil_div(count, 16) * 16; ++i, out += stride) {
    const char* const row = tile.starts[i] + tile.offset;

    F32 block[kBlockVectors];
    const auto write = [&](int64_t index) NPU_OPS_INLINE_LAMBDA {
      NPU_OPS_UNROLL
      for (int v = 0; Scaled && v < kBlockVectors; ++v) block[v] *= tile.scales[i * blocks + index];
      Writer::write(block, out + index * Writer::kBlockWords);
    };
    for (int64_t word = 0; as_stored && word < whole_blocks * Writer::kBlockWords; word += kLanes) {
      store(out + word, load<U32>(row + 4 * word));
    }
    for (int64_t index = 0; !as_stored && index < whole_blocks; ++index) {
      Reader::template read<kBlockVectors>(row, width, index * kBlockChannels, block);
      write(index);
    }
    if (whole_blocks < blocks) {
      read_rest<Reader>(row, tile.format, block);
      write(whole_blocks);
    }
  }
}

template <class Writer>
void stage(const TileRows& tile, int64_t count, float* out, int64_t stride) {
  if (tile.format.id == FormatId::kInt8)
    return stage_with<Int8CodeReader, Writer, true>(tile, count, out, stride);
  if (tile.format.id == FormatId::kFloat8)
    return stage_with<Float8CodeReader, Writer, true>(tile, count, out, stride);
  with_reader(tile.format.id, [&](auto reader) {
    stage_with<decltype(reader), Writer, false>(tile, count, out, stride);
  });
}

}  // namespace
}  // namespace npu_ops
