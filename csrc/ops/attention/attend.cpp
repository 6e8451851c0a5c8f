#include "ops/attention/attend.h"

#include <algorithm>

#include "core/parallel.h"
#include "ops/attention/flash.h"

namespace npu_ops {
namespace {

// A multiple of every instruction set's widest panel.
constexpr int64_t kRowsPerTask = 192;
// Keys are cut into spans until there are this many tasks. The thread count plays no part, so it
// cannot change a result.
constexpr int64_t kEnoughTasks = 32, kLeastSpan = 16 * kTileKeys;

// A row is one query head of one token. Each KV head numbers its rows token by token.
struct Task {
  int64_t first_row, rows, first_head, heads, span;
};

// One side's rows in a tile, and those of the next tile in the order that memory holds them.
struct TileAddresses {
  const char* starts[kTileKeys];
  const char* next_starts[kTileKeys];
  std::vector<const char*> upcoming;
};

struct alignas(64) Worker {
  std::vector<QueryBlock> blocks;  // one for each KV head of a task
  Stage stage;
  TileAddresses keys, values;
};

class Attention {
 public:
  Attention(const Kernels& kernels, const AttendCall& call)
      : kernels_(kernels),
        call_(call),
        key_format_{call.key_format, call.query.shape[2]},
        value_format_{call.value_format, call.query.shape[2]},
        width_(padded_width(call.query.shape[2])),
        heads_(call.keys.shape[2]),
        group_(call.query.shape[1] / heads_),
        rows_(call.query.shape[0] * group_),
        length_(call.length.integer(0)) {
    read_block_table();
  }

  void run(int threads) {
    if (rows_ == 0) return;
    // With few rows a task takes several heads, and so reads whole tokens.
    const int64_t heads_per_task = std::clamp<int64_t>(kRowsPerTask / rows_, 1, heads_);
    const int64_t head_groups = ceil_div(heads_, heads_per_task),
                  row_blocks = ceil_div(rows_, kRowsPerTask);
    spans_ = std::clamp<int64_t>(length_ / kLeastSpan, 1,
                                 ceil_div(kEnoughTasks, head_groups * row_blocks));
    span_keys_ = ceil_div(length_, spans_ * kTileKeys) * kTileKeys;
    if (spans_ > 1) partials_.reserve(heads_ * rows_, spans_, width_);

    std::vector<Worker> workers(threads);
    parallel_for(row_blocks * head_groups * spans_, threads, [&](int64_t task, int worker) {
      // The last rows see the most keys, so they go first.
      const int64_t first_row = (row_blocks - 1 - task % row_blocks) * kRowsPerTask;
      const int64_t first_head = task / row_blocks % head_groups * heads_per_task;
      run_task({first_row, lesser(kRowsPerTask, rows_ - first_row), first_head,
                lesser(heads_per_task, heads_ - first_head), task / row_blocks / head_groups},
               workers[worker]);
    });
    parallel_for(spans_ > 1 ? heads_ : 0, threads, [&](int64_t head, int) {
      for (int64_t row = 0; row < rows_; ++row)
        finish(partials_.merged(head * rows_ + row), head, row);
    });
  }

 private:
  void read_block_table() {
    const int64_t page_size = call_.keys.shape[1];
    const int64_t most = lesser(call_.block_table.shape[0] * page_size, INT32_MAX);
    if (length_ < 0 || length_ > most) throw OutOfRange("the length is out of range");
    pages_.resize(ceil_div(length_, page_size));
    for (size_t entry = 0; entry < pages_.size(); ++entry) {
      const int64_t page = pages_[entry] = call_.block_table.integer(entry);
      if (page < 0 || page >= call_.keys.shape[0]) throw OutOfRange("a page is out of range");
    }
  }

  int64_t end_of(int64_t row) const {
    return call_.causal ? greater(0, length_ - call_.query.shape[0] + row / group_ + 1) : length_;
  }

  char* row_of(const Tensor& tensor, int64_t head, int64_t row) const {
    return tensor.at(row / group_, head * group_ + row % group_);
  }

  // Past `end`, the last token repeats.
  void locate(const Tensor& cache, int64_t first, int64_t end, const char** starts) const {
    const int64_t page_size = cache.shape[1];
    first = lesser(first, end - 1);
    int64_t entry = first / page_size, slot = first % page_size;
    for (int64_t i = 0; i < kTileKeys; ++i) {
      starts[i] = cache.at(pages_[entry], slot);
      if (first + i + 1 < end && ++slot == page_size) slot = 0, ++entry;
    }
  }

  void advance(const Tensor& cache, const Task& task, int64_t first, int64_t end,
               TileAddresses& tile) const {
    std::copy_n(tile.next_starts, kTileKeys, tile.starts);
    locate(cache, first + kTileKeys, end, tile.next_starts);
    tile.upcoming.resize(kTileKeys * task.heads);
    const char** next = tile.upcoming.data();
    const int64_t stride = cache.stride[2], first_head = task.first_head, heads = task.heads;
    for (const char* token : tile.next_starts) {
      for (int64_t head = first_head; head < first_head + heads; ++head)
        *next++ = token + head * stride;
    }
  }

  void run_task(const Task& task, Worker& worker) {
    worker.blocks.resize(task.heads);
    for (int64_t i = 0; i < task.heads; ++i)
      load_queries(task, task.first_head + i, worker.blocks[i], worker.stage);

    const int64_t start = task.span * span_keys_;
    const int64_t end = lesser(start + span_keys_, end_of(task.first_row + task.rows - 1));
    if (start < end) {
      locate(call_.keys, start, end, worker.keys.next_starts);
      locate(call_.values, start, end, worker.values.next_starts);
    }
    for (int64_t first = start; first < end; first += kTileKeys) {
      advance(call_.keys, task, first, end, worker.keys);
      advance(call_.values, task, first, end, worker.values);
      for (int64_t i = 0; i < task.heads; ++i) {
        const int64_t head = task.first_head + i;
        const TileRows keys{key_format_, worker.keys.starts, head * call_.keys.stride[2],
                            &worker.keys.upcoming[i * kTileKeys]};
        const TileRows values{value_format_, worker.values.starts, head * call_.values.stride[2],
                              &worker.values.upcoming[i * kTileKeys]};
        worker.blocks[i].add_tile({first, lesser(kTileKeys, end - first), keys, {}, values, false},
                                  worker.stage);
      }
    }

    for (int64_t head = task.first_head; head < task.first_head + task.heads; ++head) {
      worker.blocks[head - task.first_head].read(worker.stage, [&](int64_t i, Partial& partial) {
        if (spans_ == 1) return finish(partial, head, task.first_row + i);
        partials_.keep(head * rows_ + task.first_row + i, task.span, partial);
      });
    }
  }

  void load_queries(const Task& task, int64_t head, QueryBlock& block, Stage& stage) const {
    const Tensor& query = call_.query;
    const AttentionForm form{
        key_format_, 0, value_format_, call_.scale, query.dtype == DType::kBFloat16, false};
    block.reset(kernels_, form, task.rows, stage, [&](int64_t i, float* out) {
      const int64_t row = task.first_row + i;
      kernels_.widen(row_of(query, head, row), query.stride[2], query.dtype, query.shape[2], out);
      return end_of(row);
    });
  }

  void finish(Partial& partial, int64_t head, int64_t row) const {
    partial.finish(kernels_, end_of(row) > 0, value_format_, call_.out.dtype,
                   row_of(call_.out, head, row));
  }

  const Kernels& kernels_;
  const AttendCall& call_;
  const RowFormat key_format_, value_format_;
  const int64_t width_, heads_, group_, rows_, length_;
  std::vector<int64_t> pages_;
  int64_t spans_ = 1, span_keys_ = 0;
  SpanResults partials_;  // for [head][row]
};

}  // namespace

void attend(const Kernels& kernels, const AttendCall& call, int threads) {
  Attention(kernels, call).run(threads);
}

}  // namespace npu_ops
