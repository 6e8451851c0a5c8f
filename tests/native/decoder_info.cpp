#include "ops/metadata/decoder_info.h"

#include "support.h"

namespace selftest {
namespace {

using npu_ops::MaskRule;
using npu_ops::MaskType;

bool may_attend(const MaskRule& rule, int64_t head, int64_t row, int64_t column, int64_t queries,
                int64_t keys) {
  if (row >= queries || column >= keys) return false;
  if (rule.type == MaskType::kPadding) return true;
  if (rule.type == MaskType::kBidirectional) return column < keys - 1 || row == queries - 1;
  const int64_t position = row + keys - queries, block = column / rule.block_size;
  if (column > position) return false;
  if (rule.type == MaskType::kSlidingWindow) return column > position - rule.window;
  return rule.type == MaskType::kCausal || position / rule.block_size - block < rule.local_blocks ||
         (block + head * rule.head_step + 1) % rule.vertical_stride == 0;
}

}  // namespace

void check_decoder_info(uint32_t seed) {
  Random random(seed);
  const int64_t requests = random.between(0, 4), heads = random.between(1, 3);
  const int64_t rows = random.between(0, 20), columns = random.between(0, 40);
  const Owned q_lens(DType::kInt32, {requests}, random), kv_lens(DType::kInt64, {requests}, random);
  int64_t tokens = 0;
  for (int64_t request = 0; request < requests; ++request) {
    set_integer(q_lens.at(request), q_lens.dtype, random.between(0, rows));
    set_integer(kv_lens.at(request), kv_lens.dtype, random.between(0, columns));
    tokens += q_lens.integer(request);
  }

  const auto output = [&](DType dtype, std::initializer_list<int64_t> shape) {
    return Owned(dtype, shape, random, Owned::kContiguous);
  };
  const Owned offsets = output(DType::kInt32, {requests + 1});
  const Owned padding = output(DType::kInt32, {tokens}), info = output(DType::kInt32, {tokens, 2});
  const Owned inv_freq = output(DType::kFloat32, {requests, 2});
  const DType dtype =
      random.pick({DType::kInt8, DType::kFloat8, DType::kFloat8E5M2, DType::kFloat16,
                   DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  const Owned mask = output(dtype, {requests, heads, rows, columns});
  const MaskType type =
      random.pick({MaskType::kPadding, MaskType::kCausal, MaskType::kSlidingWindow,
                   MaskType::kBidirectional, MaskType::kBlockSparse});
  const auto size = [&] { return random.pick<int64_t>({1, 2, 3, 7, INT32_MAX}); };
  const MaskRule rule{type, size(), size(), size() - 1, size(), size() - 1};
  const std::vector<double> fixed{1, 0.5};

  npu_ops::DecoderCall call{};
  call.queries = {q_lens, rows, rows, offsets, padding};
  call.keys = {kv_lens, columns, columns, {}, {}};
  call.tokens_info = info;
  call.mask = {mask, rule, true};
  call.rotary = {inv_freq, {}, fixed.data(), 8, 1};
  npu_ops::decoder_info(call, random.between(1, 3));

  require(offsets.integer(requests) == tokens, "a wrong offset");
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t request = info.integer(token, 0), position = info.integer(token, 1);
    require(offsets.integer(request) + position == token, "a wrong token position");
    require(token + padding.integer(token) == request * rows + position, "a wrong padding offset");
  }
  for (int64_t request = 0; request < requests; ++request) {
    const int64_t queries = q_lens.integer(request), keys = kv_lens.integer(request);
    require(inv_freq.value(request, 1) == (keys > 8 ? 4.0f / keys : 0.5f), "a wrong frequency");
    for (int64_t i = 0; i < heads * rows * columns; ++i) {
      const int64_t head = i / columns / rows, row = i / columns % rows, column = i % columns;
      require(mask.value(request, head, row, column) ==
                  may_attend(rule, head, row, column, queries, keys),
              "a wrong mask");
    }
  }
}

}  // namespace selftest
