#include "ops/quantisation/tile_reader.h"

namespace npu_ops {
namespace {

std::vector<int64_t> checked_group_ends(const QuantiseCall& call) {
  const int64_t rows = call.x.shape[0] * call.x.shape[1] * call.x.shape[2];
  if (!call.smooth.given()) return {};
  if (!call.group_ends.given()) return {rows};
  std::vector<int64_t> ends(call.group_ends.shape[0]);
  for (size_t group = 0; group < ends.size(); ++group) ends[group] = call.group_ends.integer(group);
  if (ends.empty() || ends.front() < 0 || ends.back() != rows ||
      !std::is_sorted(ends.begin(), ends.end())) {
    throw OutOfRange("the groups' ends do not rise to the number of rows");
  }
  return ends;
}

}  // namespace

TileReader::TileReader(const Kernels& kernels, const QuantiseCall& call)
    : kernels_(kernels), call_(call), group_ends_(checked_group_ends(call)) {}

BlockTile TileReader::read(const TilePlace& place, const TilePlace& next, Buffers& buffers) const {
  const Tensor& x = call_.x;
  const int64_t rows = place.rows.count, columns = place.columns.count;
  BlockTile tile{place.in(x), next.in(x), x.dtype,          x.stride[2],
                 rows,        columns,    call_.block_rows, call_.block_columns};
  if (x.stride[3] == item_bytes(x.dtype) && !call_.smooth.given()) return tile;

  float* const staged = buffers.staged.reserve(rows * columns);
  if (is_transposed(x)) {
    stage_by_columns(tile, staged, buffers);
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      kernels_.widen(tile.values + row * x.stride[2], x.stride[3], x.dtype, columns,
                     staged + row * columns);
    }
  }
  if (call_.smooth.given()) smooth(place, staged, buffers);
  tile.values = tile.next_values = reinterpret_cast<const char*>(staged);
  tile.dtype = DType::kFloat32;
  tile.row_stride = columns * sizeof(float);
  return tile;
}

// A cache line's worth of columns at a time, so that both sides are read and written in whole
// lines.
void TileReader::stage_by_columns(const BlockTile& tile, float* staged, Buffers& buffers) const {
  constexpr int64_t kBand = 16;
  const int64_t rows = tile.rows, column_stride = call_.x.stride[3];
  float* const band = buffers.band.reserve(std::min(kBand, tile.columns) * rows);
  for (int64_t first = 0; first < tile.columns; first += kBand) {
    const int64_t count = std::min(kBand, tile.columns - first);
    for (int64_t i = 0; i < count; ++i) {
      kernels_.widen(tile.values + (first + i) * column_stride, tile.row_stride, tile.dtype, rows,
                     band + i * rows);
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < count; ++i)
        staged[row * tile.columns + first + i] = band[i * rows + row];
    }
  }
}

void TileReader::smooth(const TilePlace& place, float* staged, Buffers& buffers) const {
  const Tensor& smooth = call_.smooth;
  const int64_t columns = place.columns.count;
  float* const factors = buffers.smooth.reserve(columns);
  const int64_t first =
      (place.a * call_.x.shape[1] + place.b) * call_.x.shape[2] + place.rows.first;
  for (int64_t row = first, end = first; row < first + place.rows.count; ++row, staged += columns) {
    if (row == end) {
      const auto group = std::upper_bound(group_ends_.begin(), group_ends_.end(), row);
      end = *group;
      kernels_.widen(smooth.at(group - group_ends_.begin(), place.columns.first), smooth.stride[1],
                     smooth.dtype, columns, factors);
    }
    for (int64_t column = 0; column < columns; ++column) staged[column] *= factors[column];
  }
}

}  // namespace npu_ops
