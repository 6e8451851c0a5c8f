// Turns rows of stored channels (keys, or a query's heads) into words with one row in each lane.
#pragma once

#include "kernels/indexer/dot.h"

namespace npu_ops {
namespace {

// Rows are read in chunks of this size, the last one padded with zeros.
constexpr int kChunkBytes = 16;
constexpr int kChunkWords = kChunkBytes / 4;

template <class Format>
constexpr int64_t words_per_row(int64_t width) {
  return ceil_div(width * Format::kItemBytes, kChunkBytes) * kChunkWords * Format::kWords;
}

// Calls emit(index, words) for each step of Dot::kStepWords words of kLanes rows.
template <class Format, bool IsQuery, class Emit>
NPU_OPS_INLINE void for_each_step(const char* const* rows, int64_t width, int64_t channel_stride,
                                  Emit emit) {
  constexpr int kItems = kChunkBytes / Format::kItemBytes;
  const auto emit_chunk = [&](int64_t chunk, const char* const* from,
                              int64_t offset) NPU_OPS_INLINE_LAMBDA {
    U32 stored[kChunkWords];
    load_columns(from, offset, stored);
    NPU_OPS_UNROLL
    for (int column = 0; column < kChunkWords; ++column) {
      U32 words[Format::kWords];
      Format::template expand<IsQuery>(stored[column], words);
      NPU_OPS_UNROLL
      for (int i = 0; i < Format::kWords; i += Format::Dot::kStepWords) {
        emit((chunk * kChunkWords + column) * Format::kWords + i, words + i);
      }
    }
  };

  const char* own_rows[kLanes];  // a copy that the stores in `emit` cannot alias
  NPU_OPS_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) own_rows[lane] = rows[lane];
  const int64_t whole_chunks = channel_stride == Format::kItemBytes ? width / kItems : 0;
  int64_t chunk = 0;
  for (; chunk < whole_chunks; ++chunk) emit_chunk(chunk, own_rows, chunk * kChunkBytes);

  // A row's tail, or a row whose channels lie apart, is gathered item by item.
  for (; chunk * kItems < width; ++chunk) {
    char gathered[kLanes][kChunkBytes] = {};
    const char* gathered_rows[kLanes];
    const int64_t items = lesser(kItems, width - chunk * kItems);
    for (int lane = 0; lane < kLanes; ++lane) {
      gathered_rows[lane] = gathered[lane];
      for (int64_t item = 0; item < items; ++item) {
        std::memcpy(gathered[lane] + item * Format::kItemBytes,
                    rows[lane] + (chunk * kItems + item) * channel_stride, Format::kItemBytes);
      }
    }
    emit_chunk(chunk, gathered_rows, 0);
  }
}

// A packed query is a run of head groups: this header, then the words as [word][head].
struct HeadGroupHeader {
  float weight[kHeadGroup];
  uint32_t start[kHeadGroup];  // of each head's integer sum
};

template <class Format>
constexpr int64_t head_group_bytes(int64_t width) {
  return sizeof(HeadGroupHeader) + words_per_row<Format>(width) * kHeadGroup * 4;
}

// The nearest fp16 value, ties to even, as a float.
NPU_OPS_INLINE float round_to_half(float value) {
  const float size = __builtin_fabsf(value);
  if (size >= 65520.0f) return __builtin_copysignf(__builtin_inff(), value);
  // Adding a number 2^13 times larger leaves exactly the bits that fp16 keeps.
  const uint32_t exponent = load<uint32_t>(&size) & 0x7f800000u;
  const float larger = size < 0x1p-14f ? 0.5f : load<float>(&exponent) * 8192.0f;
  return __builtin_copysignf((size + larger) - larger, value);
}

NPU_OPS_INLINE float head_weight(const IndexerShape& shape, const QueryRow& query, int64_t head) {
  const float weight = query.weights[head] * query.scales[head];
  return shape.ascend_rounding ? round_to_half(weight) : weight;
}

template <class Format>
void pack_head_groups(const IndexerShape& shape, const QueryRow& query, char* packed,
                      int64_t group_bytes) {
  using Dot = typename Format::Dot;
  for (int64_t first = 0; first < shape.heads; first += kLanes) {
    const char* heads[kLanes];  // spare lanes repeat the last head, and are never summed
    for (int lane = 0; lane < kLanes; ++lane) {
      heads[lane] = query.values + lesser(first + lane, shape.heads - 1) * query.head_stride;
    }
    const int64_t live = lesser(kLanes, shape.heads - first);
    char* const groups = packed + first / kHeadGroup * group_bytes;

    U32 excess{};
    for_each_step<Format, true>(
        heads, shape.width, query.channel_stride, [&](int64_t index, const U32* step) {
          for (int i = 0; i < Dot::kStepWords; ++i) {
            const U32 word = step[i];
            char* const slot = groups + sizeof(HeadGroupHeader) + (index + i) * kHeadGroup * 4;
            NPU_OPS_UNROLL
            for (int group = 0; group < kLanes / kHeadGroup; ++group) {
              if (group * kHeadGroup >= live) break;
              std::memcpy(slot + group * group_bytes,
                          reinterpret_cast<const char*>(&word) + group * kHeadGroup * 4,
                          kHeadGroup * 4);
            }
          }
          if constexpr (Dot::kQueryExcess) excess = Dot::query_excess(excess, step);
        });

    for (int lane = 0; lane < ceil_div(live, kHeadGroup) * kHeadGroup; ++lane) {
      auto& header = *reinterpret_cast<HeadGroupHeader*>(groups + lane / kHeadGroup * group_bytes);
      const int64_t head = lesser(first + lane, shape.heads - 1);
      header.weight[lane % kHeadGroup] = head_weight(shape, query, head);
      header.start[lane % kHeadGroup] = -excess[lane];
    }
  }
}

}  // namespace
}  // namespace npu_ops
