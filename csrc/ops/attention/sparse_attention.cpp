#include "ops/attention/sparse_attention.h"

#include <atomic>
#include <memory>

#include "core/parallel.h"
#include "ops/attention/flash.h"
#include "ops/attention/selected_rows.h"

namespace npu_ops {
namespace {

// Fewer keys than this do not repay a thread's own copy of the queries.
constexpr int64_t kLeastSpan = 2 * kTileKeys;

// Whether `value` is `key`'s first channels.
bool starts_alike(const Tensor& key, const Tensor& value) {
  return key.data == value.data && key.dtype == value.dtype && value.shape[3] <= key.shape[3] &&
         std::equal(key.stride, key.stride + Tensor::kMaxRank, value.stride);
}

struct alignas(64) Worker {
  Worker(const Kernels& kernels, const SparseCall& call)
      : keys(kernels, call.key, call.key_scale),
        rope(kernels, call.key_rope, no_scales),
        values(kernels, call.value, call.value_scale) {}

  const Tensor no_scales;
  SelectedRows keys, rope, values;
  std::vector<Batch::Slot> slots;
  QueryBlock block;
  Stage stage;
};

// A job is one query token's heads that share a KV head.
class SparseAttention {
 public:
  SparseAttention(const Kernels& kernels, const SparseCall& call)
      : kernels_(kernels),
        call_(call),
        batch_(call.layout, call.query, call.key),
        heads_(call.key.shape[2]),
        group_(call.query.shape[2] / heads_),
        value_format_{FormatId::kFloat32, call.value.shape[3]} {
    for (size_t row = 0; row < batch_.rows().size(); ++row) {
      const int64_t keys = batch_.rows()[row].keys;
      bool bad = false;
      if (keys >= 0)
        for_each_position(call.indices, call.indices, row, [&](int64_t position, char*) {
          bad |= position < -1 || position >= keys;
        });
      if (bad) throw OutOfRange("a position is out of range");
    }
    if (call.sinks.given()) {
      sinks_.resize(call.sinks.shape[0]);
      kernels.widen(call.sinks.data, call.sinks.stride[0], call.sinks.dtype, sinks_.size(),
                    sinks_.data());
    }
  }

  void run(int threads) {
    const int64_t jobs = batch_.rows().size() * heads_, k = call_.indices.shape[3];
    if (jobs == 0) return;
    has_keys_ = std::vector<std::atomic<bool>>(jobs);
    spans_ = std::clamp<int64_t>(k / kLeastSpan, 1, ceil_div(threads, jobs));
    if (spans_ > 1) partials_.reserve(jobs * group_, spans_, padded_width(value_format_.width));
    std::vector<std::unique_ptr<Worker>> workers(threads);
    parallel_for(jobs * spans_, threads, [&](int64_t task, int index) {
      if (!workers[index]) workers[index] = std::make_unique<Worker>(kernels_, call_);
      run_span(task / spans_, task % spans_, *workers[index]);
    });
    parallel_for(spans_ > 1 ? ceil_div(jobs * group_, kMaxLanes) : 0, threads,
                 [&](int64_t task, int) {
                   for (int64_t i = task * kMaxLanes;
                        i < lesser((task + 1) * kMaxLanes, jobs * group_); ++i) {
                     finish(partials_.merged(i), i / group_, i % group_);
                   }
                 });
  }

 private:
  bool values_are_keys() const {
    const Tensor &key_scale = call_.key_scale, &value_scale = call_.value_scale;
    return starts_alike(call_.key, call_.value) &&
           (!key_scale.given() || (starts_alike(key_scale, value_scale) &&
                                   call_.key.shape[3] / key_scale.shape[3] ==
                                       call_.value.shape[3] / value_scale.shape[3]));
  }

  bool bfloat16_suffices() const {
    const auto fits = [](const Tensor& x) {
      return x.dtype == DType::kBFloat16 || item_bytes(x.dtype) == 1;
    };
    return fits(call_.query) && fits(call_.query_rope) && fits(call_.key) && fits(call_.key_rope) &&
           fits(call_.value);
  }

  char* row_of(const Tensor& tensor, int64_t job, int64_t head) const {
    const int64_t row = job / heads_;
    return tensor.at(row / tensor.shape[1], row % tensor.shape[1], head);
  }

  void select(int64_t job, int64_t span, std::vector<Batch::Slot>& slots) const {
    const Tensor& indices = call_.indices;
    const Row& row = batch_.rows()[job / heads_];
    const int64_t k = indices.shape[3];
    slots.clear();
    const char* const positions = row_of(indices, job, job % heads_);
    for (int64_t i = k * span / spans_; i < k * (span + 1) / spans_; ++i) {
      const int64_t position = indices.integer_at(positions + i * indices.stride[3]);
      if (position >= 0 && position < row.end)
        slots.push_back(batch_.locate(row.request, position));
    }
  }

  void run_span(int64_t job, int64_t span, Worker& worker) {
    select(job, span, worker.slots);
    const int64_t count = worker.slots.size(), head = job % heads_;
    if (count > 0) {
      worker.slots.resize(count + 2 * kTileKeys, worker.slots.back());
      has_keys_[job] = true;
    }

    AttentionForm form{worker.keys.format(), call_.key_rope.shape[3], worker.values.format(),
                       call_.scale,          bfloat16_suffices(),     bfloat16_suffices()};
    if (call_.fast_rounding) {
      form.key_group_width = worker.keys.int8_group_width();
      form.value_group_width = worker.values.int8_group_width();
    }
    worker.block.reset(kernels_, form, group_, worker.stage, [&](int64_t i, float* out) {
      for (const Tensor* part : {&call_.query, &call_.query_rope}) {
        if (!part->shape[3]) continue;
        kernels_.widen(row_of(*part, job, head * group_ + i), part->stride[3], part->dtype,
                       part->shape[3], out);
        out += padded_width(part->shape[3]);
      }
      return count;
    });

    for (int64_t first = 0; first < count; first += kTileKeys) {
      const Batch::Slot* const slots = &worker.slots[first];
      Tile tile{first,
                lesser(kTileKeys, count - first),
                worker.keys.tile(slots, head),
                {},
                {},
                values_are_keys()};
      if (form.rope_width) tile.rope = worker.rope.tile(slots, head);
      tile.values = tile.values_are_keys ? tile.keys : worker.values.tile(slots, head);
      worker.block.add_tile(tile, worker.stage);
    }
    worker.block.read(worker.stage, [&](int64_t i, Partial& partial) {
      spans_ == 1 ? finish(partial, job, i) : partials_.keep(job * group_ + i, span, partial);
    });
  }

  void finish(Partial& partial, int64_t job, int64_t member) const {
    const int64_t head = job % heads_ * group_ + member;
    if (call_.lse.given())
      *reinterpret_cast<float*>(row_of(call_.lse, job, head)) = partial.log_sum_exp();
    if (call_.max_logits.given())
      *reinterpret_cast<float*>(row_of(call_.max_logits, job, head)) = partial.max_logit();
    if (!sinks_.empty()) partial.add_sink(sinks_[head]);
    partial.finish(kernels_, has_keys_[job], value_format_, call_.out.dtype,
                   row_of(call_.out, job, head));
  }

  const Kernels& kernels_;
  const SparseCall& call_;
  const Batch batch_;
  const int64_t heads_, group_;
  const RowFormat value_format_;
  std::vector<float> sinks_;
  std::vector<std::atomic<bool>> has_keys_;  // for each job
  int64_t spans_ = 1;
  SpanResults partials_;  // for [job][member of its group]
};

}  // namespace

void sparse_attention(const Kernels& kernels, const SparseCall& call, int threads) {
  SparseAttention(kernels, call).run(threads);
}

}  // namespace npu_ops
