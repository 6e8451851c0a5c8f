// What each instruction set provides. These functions never allocate, schedule or check.
#pragma once

#include <cstdint>

#include "core/tensor.h"
#include "kernels/attention/interface.h"

namespace npu_ops {

// The widest vector, in 32-bit lanes. Buffers that take whole-vector stores have this much slack.
constexpr int kMaxLanes = 16;
// A multiple of every instruction set's key tile, so spans of it leave no tile partly filled.
constexpr int kTileMultiple = 192;

struct IndexerShape {
  int64_t heads;
  int64_t width;
  bool ascend_rounding;
};

struct QueryRow {
  const char* values;
  int64_t head_stride;
  int64_t channel_stride;
  const float* weights;
  const float* scales;
};

// A packed query, and which keys of a span it sees: scores[0] is for key `first`.
struct RowInSpan {
  const void* packed_query;
  int64_t first;
  int64_t last;  // one past
  float* scores;
};

// Consecutive keys of one request, with their pages already looked up.
struct KeySpan {
  const char* const* keys;  // `count` addresses, then kTileMultiple more that are safe to read
  const float* scales;      // likewise
  int64_t count;
  int64_t channel_stride;
};

// The indexer's inner loops for one key format.
struct Scorer {
  int64_t (*packed_query_bytes)(const IndexerShape&);  // a multiple of 64
  int64_t (*tile_bytes)(const IndexerShape&);
  void (*pack_query)(const IndexerShape&, const QueryRow&, void* packed);
  void (*score)(const IndexerShape&, const KeySpan&, const RowInSpan* rows, int row_count,
                void* tile);
  // Issues nothing but this scorer's multiply instruction; returns the multiply-adds done.
  int64_t (*run_at_limit)(int64_t rounds);
  // Heads of more channels than `widest` go to `wider`.
  int64_t widest;
  const Scorer* wider;
};

// A rank is an int32 that orders as its score does, with -0.0 equal to 0.0 and NaN lowest.
constexpr int32_t kLowestRank = INT32_MIN;

// Rows of adjacent 16-bit or 32-bit floats, cut into blocks from the top left.
struct BlockTile {
  const char* values;
  const char* next_values;  // of the tile to prefetch
  DType dtype;
  int64_t row_stride;
  int64_t rows, columns, block_rows, block_columns;
};

struct ScaleRule {
  bool fastdeploy;              // or else Ascend's
  float largest_code, ceiling;  // for Ascend's
  bool fine_grained;            // for FastDeploy's, whose codes are e4m3
  bool power_of_two;
  float min_amax = 0;  // for Ascend's
};

// Each is [block row][block column] for one tile, padded to a multiple of kMaxLanes.
struct BlockArrays {
  float* peaks;  // the largest finite size, negated if the block holds NaN or infinity
  float* scales;
  float *factors, *divisors;  // a code is round(x * factor / divisor)
  float* reciprocals;         // of the divisors; 0 marks a block that needs care
};

struct CodeTile {
  char* codes;
  DType dtype;
  int64_t row_stride;
};

struct CodeRow {
  const char* codes;
  DType dtype;
  int64_t columns, block_columns;
  const float* scales;
};

// One token's angles. Rope applies to 2 * pairs channels from `first` on.
struct Rope {
  const float *cos, *sin;  // one for each pair; if interleaved, for each channel, with sin's sign
  int64_t first, pairs;
  bool interleaved;
};

constexpr int kMxfp4Group = 32;

// Rows of MXFP4 values, and their e8m0 scales.
struct Mxfp4Rows {
  const char *values, *scales;
  int64_t row_stride, byte_stride, scale_row_stride, scale_stride;
  int64_t count, groups;
};

struct Mxfp4Kernels {
  // Whole groups of fp32 values, to half as many bytes and a scale for each group.
  void (*encode)(const float* values, int64_t groups, char* out, float* scales);
  // These two put each group's even channels before its odd ones. The first gives each row one
  // factor, or 0 if int8 cannot hold the row exactly. It returns how many such rows there are.
  int64_t (*to_int8)(const Mxfp4Rows&, char* out, float* factors);
  void (*to_float)(const Mxfp4Rows&, float* out);
};

// The compressor pools up to this many tokens at a time.
constexpr int kPoolTokens = 8;

// Each row is whole blocks of adjacent channels.
struct PoolTokens {
  const char *values[kPoolTokens], *logits[kPoolTokens];
  const float* biases[kPoolTokens];
  DType dtype;  // of the values and logits
  int count;
  int64_t values_ahead, logits_ahead;  // in bytes, to the rows to prefetch
};

// A running softmax for each channel.
struct Pool {
  float *peaks, *totals, *sums;
  int64_t width;  // the arrays are padded to whole blocks
};

struct Kernels {
  Scorer scorers[kFormatCount];  // by FormatId; empty where the indexer does not take the format

  // out[i] = float(source[i * stride]), for e8m0 or any float dtype of 16 bits or more.
  void (*widen)(const char* source, int64_t stride, DType dtype, int64_t count, float* out);

  // Lists, by position, the scores whose rank reaches `floor`, and returns how many. Once k are
  // listed, a rank equal to the floor can no longer win and is left out.
  int64_t (*shortlist)(const float* scores, int64_t count, int32_t floor, int64_t k, int32_t* ranks,
                       int32_t* positions);
  int64_t (*count_above)(const int32_t* ranks, int64_t count, int32_t bar);

  // Quantisation's three steps: the peaks; the other arrays; the codes.
  void (*measure_blocks)(const BlockTile&, float* peaks);
  void (*scale_blocks)(const ScaleRule&, const BlockArrays&, int64_t count);
  void (*encode_blocks)(const BlockTile&, const ScaleRule&, const BlockArrays&, const CodeTile&);
  void (*decode_row)(const CodeRow&, DType dtype, char* out);

  AttentionKernels attention;
  // Applies rope to `count` fp32 rows in place, and then takes their Hadamard transform if asked.
  void (*rotate_index_rows)(const Rope&, bool hadamard, float* rows, int64_t count, int64_t width);

  Mxfp4Kernels mxfp4;
  void (*add_to_pool)(const Pool&, const PoolTokens&);
  // Leaves the weighted means in `sums`, after an RMS norm with this padded weight.
  void (*normalise_pool)(const Pool&, const float* weight, float eps);
  // Of each position * frequency, rounded to fp32. The count is in whole blocks.
  void (*sines_and_cosines)(float position, const float* frequencies, int64_t count, float* sines,
                            float* cosines);
};

// The kernels that an instruction set replaces in the one before it. The rest are left empty.
struct Upgrade {
  Scorer int8{}, float8{}, bfloat16{};
  const PairKernels* pairs = nullptr;
  const MatrixKernels* matrices = nullptr;
  const CodeKernels* codes = nullptr;
};

}  // namespace npu_ops
