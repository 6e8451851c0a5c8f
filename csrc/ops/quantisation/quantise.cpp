#include "ops/quantisation/quantise.h"

#include <cmath>
#include <mutex>
#include <vector>

#include "core/huge_pages.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/quantisation/tile_reader.h"

namespace npu_ops {
namespace {

float merged_peak(float a, float b) {
  const float size = std::max(std::abs(a), std::abs(b));
  return std::signbit(a) || std::signbit(b) ? -size : size;
}

class Quantiser {
 public:
  Quantiser(const Kernels& kernels, const QuantiseCall& call, int threads)
      : kernels_(kernels),
        call_(call),
        tiling_(call.x, call.block_rows, call.block_columns),
        reader_(kernels, call),
        workers_(threads) {
    for (int64_t b = 0; call.live_rows.given() && b < call.x.shape[1]; ++b) {
      live_rows_.push_back(std::clamp<int64_t>(call.live_rows.integer(b), 0, call.x.shape[2]));
    }
  }

  void run() {
    prefer_huge_pages(call_.codes);
    zero_unused();
    if (call_.per_tensor || tiling_.splits_blocks()) {
      run_in_two_sweeps();
      return;
    }
    for_each_tile([&](const TilePlace& place, const BlockTile& tile, Worker& worker) {
      const BlockArrays blocks = worker.block_arrays(blocks_in(place));
      kernels_.measure_blocks(tile, blocks.peaks);
      encode(place, tile, blocks, worker);
    });
  }

 private:
  struct alignas(64) Worker {
    TileReader::Buffers input;
    Scratch<float> per_block;
    Scratch<char> codes;

    BlockArrays block_arrays(int64_t blocks) {
      const int64_t each = ceil_div(blocks, kMaxLanes) * kMaxLanes;
      float* const first = per_block.reserve(5 * each);
      return {first, first + each, first + 2 * each, first + 3 * each, first + 4 * each};
    }
  };

  // Where a scale depends on several tiles, all are measured before any is encoded.
  void run_in_two_sweeps() {
    const int64_t* const shape = call_.scales.shape;
    std::vector<float> shared(shape[0] * shape[1] * shape[2] * shape[3]);
    const auto shared_peak = [&](const TilePlace& place, int64_t row, int64_t column) -> float& {
      if (call_.per_tensor) return shared[0];
      return shared[((place.a * shape[1] + place.b) * shape[2] + row) * shape[3] + column];
    };
    std::mutex mutex;
    for_each_tile([&](const TilePlace& place, const BlockTile& tile, Worker& worker) {
      const BlockArrays blocks = worker.block_arrays(blocks_in(place));
      kernels_.measure_blocks(tile, blocks.peaks);
      const std::lock_guard lock(mutex);
      for_each_block(place, [&](int64_t index, int64_t row, int64_t column) {
        float& peak = shared_peak(place, row, column);
        peak = merged_peak(peak, blocks.peaks[index]);
      });
    });
    for_each_tile([&](const TilePlace& place, const BlockTile& tile, Worker& worker) {
      const BlockArrays blocks = worker.block_arrays(blocks_in(place));
      for_each_block(place, [&](int64_t index, int64_t row, int64_t column) {
        blocks.peaks[index] = shared_peak(place, row, column);
      });
      encode(place, tile, blocks, worker);
    });
  }

  int64_t live_rows(int64_t b) const {
    return live_rows_.empty() ? call_.x.shape[2] : live_rows_[b];
  }

  int64_t blocks_in(const TilePlace& place) const {
    return ceil_div(place.rows.count, call_.block_rows) *
           ceil_div(place.columns.count, call_.block_columns);
  }

  // Calls visit(index in the tile, block row, block column).
  template <class Visit>
  void for_each_block(const TilePlace& place, Visit visit) const {
    const int64_t top = place.rows.first / call_.block_rows;
    const int64_t left = place.columns.first / call_.block_columns;
    const int64_t down = ceil_div(place.rows.count, call_.block_rows);
    const int64_t across = ceil_div(place.columns.count, call_.block_columns);
    for (int64_t i = 0; i < down; ++i) {
      for (int64_t j = 0; j < across; ++j) visit(i * across + j, top + i, left + j);
    }
  }

  // Calls visit(place, tile, worker) for the live part of each tile.
  template <class Visit>
  void for_each_tile(Visit visit) {
    parallel_for(tiling_.tasks(), workers_.size(), [&](int64_t task, int worker) {
      const auto [first, count] = tiling_.tiles_of(task);
      TilePlace next = tiling_.place(first);
      for (int64_t index = first; index < first + count; ++index) {
        TilePlace place = next;
        next = tiling_.place(std::min(index + 1, tiling_.count() - 1));
        place.rows.count = std::min(place.rows.count, live_rows(place.b) - place.rows.first);
        if (place.rows.count <= 0 || place.columns.count == 0) continue;
        visit(place, reader_.read(place, next, workers_[worker].input), workers_[worker]);
      }
    });
  }

  void encode(const TilePlace& place, const BlockTile& tile, const BlockArrays& blocks,
              Worker& worker) const {
    kernels_.scale_blocks(call_.rule, blocks, blocks_in(place));
    write_scales(place, blocks.scales);

    const Tensor& codes = call_.codes;
    char* const out = place.in(codes);
    if (codes.stride[3] == 1) {
      kernels_.encode_blocks(tile, call_.rule, blocks, {out, codes.dtype, codes.stride[2]});
      return;
    }
    char* staged = worker.codes.reserve(tile.rows * tile.columns);
    kernels_.encode_blocks(tile, call_.rule, blocks, {staged, codes.dtype, tile.columns});
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t column = 0; column < tile.columns; ++column) {
        out[row * codes.stride[2] + column * codes.stride[3]] = *staged++;
      }
    }
  }

  // Of the tiles that share a scale, the first writes it.
  void write_scales(const TilePlace& place, const float* scales) const {
    const int64_t top = place.rows.first, left = place.columns.first;
    if (call_.per_tensor) {
      if (!(place.a | place.b | top | left)) std::memcpy(call_.scales.data, scales, sizeof(float));
    } else if (top % call_.block_rows == 0 && left % call_.block_columns == 0) {
      char* const matrix = call_.scales.at(place.a, place.b);
      const int64_t down = call_.scales.stride[2], across = call_.scales.stride[3];
      for_each_block(place, [=](int64_t index, int64_t row, int64_t column) {
        std::memcpy(matrix + row * down + column * across, scales + index, sizeof(float));
      });
    }
  }

  void zero_unused() const {
    const Tensor &codes = call_.codes, &scales = call_.scales;
    const int64_t rows = codes.shape[2], columns = codes.shape[3], inner = codes.shape[1];
    if (live_rows_.empty() && scales.shape[2] <= ceil_div(rows, call_.block_rows)) return;
    const bool share = !live_rows_.empty() && inner * rows * columns > Tiling::kTaskItems;
    parallel_for(codes.shape[0] * inner, share ? workers_.size() : 1, [&](int64_t matrix, int) {
      const int64_t a = matrix / inner, b = matrix % inner, live = live_rows(b);
      for (int64_t row = live; row < rows; ++row) {
        zero<char>(codes.at(a, b, row), codes.stride[3], columns);
      }
      for (int64_t column = 0; live < scales.shape[2] && column < scales.shape[3]; ++column) {
        zero<float>(scales.at(a, b, live) + column * scales.stride[3], scales.stride[2],
                    scales.shape[2] - live);
      }
    });
  }

  template <class T>
  static void zero(char* first, int64_t stride, int64_t count) {
    if (stride == sizeof(T)) {
      std::memset(first, 0, count * sizeof(T));
    } else {
      for (int64_t i = 0; i < count; ++i) std::memset(first + i * stride, 0, sizeof(T));
    }
  }

  const Kernels& kernels_;
  const QuantiseCall& call_;
  const Tiling tiling_;
  const TileReader reader_;
  std::vector<int64_t> live_rows_;
  std::vector<Worker> workers_;
};

}  // namespace

void quantise(const Kernels& kernels, const QuantiseCall& call, int threads) {
  Quantiser(kernels, call, threads).run();
}

}  // namespace npu_ops
