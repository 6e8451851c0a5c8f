#include "ops/compression/entry_writer.h"

#include <cfloat>

namespace npu_ops {
namespace {

struct Slot {
  int64_t page, place;
};

// The page was checked already; it is clamped in case another thread has changed the table since.
Slot locate(const Tensor& table, int64_t request, const Tensor& pool, int64_t position) {
  const int64_t page = table.integer(request, position / pool.shape[1]);
  return {std::clamp<int64_t>(page, 0, pool.shape[0] - 1), position % pool.shape[1]};
}

}  // namespace

EntryWriter::EntryWriter(const Kernels& kernels, const CompressCall& call)
    : kernels_(kernels),
      call_(call),
      width_(call.width()),
      padded_(padded_width(width_)),
      writer_(kernels, call.cache, call.power_of_two),
      frequencies_(padded_width(2 * call.inv_freq.shape[0])),
      cos_(frequencies_.size()),
      sin_(cos_.size()) {
  float* const room = room_.reserve(5 * padded_);
  std::fill_n(room, 5 * padded_, 0.0f);
  pool_ = {room, room + padded_, room + 2 * padded_, width_};
  weight_ = room + 3 * padded_;
  zeros_ = room + 4 * padded_;
  const Tensor &weight = call.norm_weight, &inv_freq = call.inv_freq;
  kernels.widen(weight.data, weight.stride[0], weight.dtype, width_, weight_);
  const int64_t pairs = inv_freq.shape[0];
  kernels.widen(inv_freq.data, inv_freq.stride[0], inv_freq.dtype, pairs, frequencies_.data());
  // A pair's first channel takes minus the sine, which is the sine of minus the angle.
  for (int64_t pair = pairs - 1; pair >= 0; --pair) {
    frequencies_[2 * pair + 1] = frequencies_[pair];
    frequencies_[2 * pair] = -frequencies_[pair];
  }
}

void EntryWriter::write(const NewTokens& tokens, int64_t entry) {
  std::fill_n(pool_.peaks, padded_, -FLT_MAX);
  std::fill_n(pool_.totals, padded_, 0.0f);
  std::fill_n(pool_.sums, padded_, 0.0f);
  const int64_t ratio = call_.ratio(), end = (entry + 1) * ratio;
  for (int64_t first = greater(end - call_.series() * ratio, 0); first < end; first += kPoolTokens)
    pool(tokens, entry, first, lesser(first + kPoolTokens, end));
  kernels_.normalise_pool(pool_, weight_, call_.eps);
  kernels_.rotate_index_rows(rope_at(entry * ratio), call_.hadamard, pool_.sums, 1, width_);
  const Tensor& cache = call_.cache.values;
  const Slot slot = locate(call_.block_table, tokens.request, cache, entry);
  writer_.write(pool_.sums, slot.page * cache.shape[1] + slot.place);
}

void EntryWriter::pool(const NewTokens& tokens, int64_t entry, int64_t first, int64_t last) {
  const Tensor &values = call_.values, &logits = call_.logits, &state = call_.state;
  const int64_t ratio = call_.ratio(), own_group = entry * ratio;
  const auto channels = [](const Tensor& tensor, int axis, const char* row, int64_t skipped) {
    return Channels{row + skipped * tensor.stride[axis], tensor.stride[axis], tensor.dtype};
  };
  const bool in_place = first >= tokens.start &&
                        readable_as(values.dtype, channels(values, 2, values.data, 0)) &&
                        readable_as(values.dtype, channels(logits, 2, logits.data, 0));
  PoolTokens rows{{}, {}, {}, in_place ? values.dtype : DType::kFloat32, 0, 0, 0};
  if (in_place) {
    rows.values_ahead = lesser(ratio, kPoolTokens) * values.stride[1];
    rows.logits_ahead = lesser(ratio, kPoolTokens) * logits.stride[1];
  }

  for (int64_t position = first; position < last; ++position) {
    const bool is_own = position >= own_group;
    const int64_t skipped = is_own ? call_.channels() - width_ : 0;
    Channels value, logit, bias{reinterpret_cast<const char*>(zeros_), 4, DType::kFloat32};
    if (position >= tokens.start) {
      const Tensor& biases = call_.position_bias;
      value = channels(values, 2, tokens.row(values, position), skipped);
      logit = channels(logits, 2, tokens.row(logits, position), skipped);
      bias = channels(biases, 1, biases.at(position - own_group + (is_own ? 0 : ratio)), skipped);
    } else {
      const Slot slot = locate(call_.state_table, tokens.request, state, position);
      value = channels(state, 2, state.at(slot.page, slot.place), skipped);
      logit = channels(state, 2, state.at(slot.page, slot.place), call_.channels() + skipped);
    }
    const int i = rows.count++;
    rows.values[i] = as_dtype(rows.dtype, value, 3 * i);
    rows.logits[i] = as_dtype(rows.dtype, logit, 3 * i + 1);
    rows.biases[i] = reinterpret_cast<const float*>(as_dtype(DType::kFloat32, bias, 3 * i + 2));
  }
  kernels_.add_to_pool(pool_, rows);
}

bool EntryWriter::readable_as(DType dtype, const Channels& row) const {
  return row.dtype == dtype && row.stride == item_bytes(dtype) && width_ == padded_;
}

// A row that has to be converted becomes fp32.
const char* EntryWriter::as_dtype(DType dtype, const Channels& row, int64_t spare_row) {
  if (readable_as(dtype, row)) return row.first;
  float* const spare = spare_room_.reserve(3 * kPoolTokens * padded_) + spare_row * padded_;
  kernels_.widen(row.first, row.stride, row.dtype, width_, spare);
  std::fill(spare + width_, spare + padded_, 0.0f);
  return reinterpret_cast<const char*>(spare);
}

Rope EntryWriter::rope_at(int64_t position) {
  kernels_.sines_and_cosines(position, frequencies_.data(), frequencies_.size(), sin_.data(),
                             cos_.data());
  const int64_t pairs = call_.inv_freq.shape[0];
  return {cos_.data(), sin_.data(), width_ - 2 * pairs, pairs, true};
}

}  // namespace npu_ops
