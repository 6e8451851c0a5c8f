#include "ops/quantisation/quantise.h"

#include <cmath>

#include "core/numbers.h"
#include "ops/quantisation/dequantise.h"
#include "support.h"

namespace selftest {
namespace {

using npu_ops::ceil_div;

float largest_code(DType code) {
  return code == DType::kInt8 ? 127 : code == DType::kFloat8 ? 448 : 57344;
}

// Twins start with the same strides and bytes, so any difference at the end is the kernels'.
struct Outputs {
  Outputs(const Tensor& x, DType code, DType restored_dtype, int64_t block_rows,
          int64_t block_columns, Random random)
      : codes(code, {x.shape[0], x.shape[1], x.shape[2], x.shape[3]}, random),
        scales(DType::kFloat32,
               {x.shape[0], x.shape[1], ceil_div(x.shape[2], block_rows),
                ceil_div(x.shape[3], block_columns)},
               random),
        restored(x) {
    restored.dtype = restored_dtype;
    int64_t bytes = item_bytes(restored_dtype);
    for (int axis = 3; axis >= 0; bytes *= x.shape[axis--]) restored.stride[axis] = bytes;
    restored_bytes.resize(bytes);
    restored.data = restored_bytes.data();
  }

  void fill(const Kernels& kernels, npu_ops::QuantiseCall call, int threads) {
    call.codes = codes;
    call.scales = scales;
    if (call.per_tensor) std::fill_n(call.scales.shape, 4, 1);
    quantise(kernels, call, threads);
    if (call.per_tensor) std::fill_n(scales.stride, 4, 0);
    dequantise(kernels, {codes, scales, restored, call.block_rows, call.block_columns}, threads);
  }

  bool same_as(const Outputs& other) const {
    if (codes.bytes() != other.codes.bytes() || scales.bytes() != other.scales.bytes())
      return false;
    // A product's NaN has its sign and payload from the CPU.
    const int size = item_bytes(restored.dtype);
    for (size_t byte = 0; byte < restored_bytes.size(); byte += size) {
      const char *a = &restored_bytes[byte], *b = &other.restored_bytes[byte];
      if (std::memcmp(a, b, size) != 0 &&
          !(std::isnan(value_at(a, restored.dtype)) && std::isnan(value_at(b, restored.dtype))))
        return false;
    }
    return true;
  }

  Owned codes, scales;
  Tensor restored;
  std::vector<char> restored_bytes;
};

void compare(const Kernels& kernels, const Kernels& portable, const npu_ops::QuantiseCall& call,
             DType code, Random& random, bool ordinary) {
  const Tensor& x = call.x;
  Outputs ours(x, code, x.dtype, call.block_rows, call.block_columns, random);
  Outputs theirs(x, code, x.dtype, call.block_rows, call.block_columns, random);
  ours.fill(kernels, call, random.between(1, 3));
  theirs.fill(portable, call, 1);
  require(ours.same_as(theirs), "quantised bytes differ from the portable path's");

  for (int sample = 0; ordinary && sample < 20; ++sample) {
    int64_t at[4];
    for (int axis = 0; axis < 4; ++axis) at[axis] = random.between(0, x.shape[axis] - 1);
    const auto value = [&](const Tensor& tensor) {
      return value_at(tensor.at(at[0], at[1], at[2]) + at[3] * tensor.stride[3], tensor.dtype);
    };
    require(std::abs(value(ours.restored) / value(x) - 1) < 0.14, "a value did not survive");
  }
}

}  // namespace

void check_quantise(const Kernels& kernels, const Kernels& portable, uint32_t seed) {
  Random random(seed);
  const DType dtype = random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  // Two problems have blocks too large for one tile.
  const bool huge = seed < 2;
  const int64_t a = huge ? 1 : random.between(1, 2), b = huge ? 1 : random.between(1, 3);
  const int64_t columns =
      huge ? 130 : random.pick<int64_t>({128, 256, 9000, random.between(1, 500)});
  const int64_t rows = huge ? 8300 : random.between(1, columns < 9000 ? 20 : 2);
  Owned x(dtype, {a, b, rows, columns}, random);
  const bool ordinary = !random.one_in(3);  // or else any bits
  if (ordinary) x.fill_factors(random);

  if (!huge && random.one_in(4)) {  // the same memory, read as a transposed matrix
    x.stride[2] = item_bytes(dtype);
    x.stride[3] = rows * x.stride[2];
  }

  npu_ops::QuantiseCall call{};
  call.x = x;
  call.rule.fastdeploy = !huge && random.one_in(3);
  const DType code = call.rule.fastdeploy
                         ? DType::kFloat8
                         : random.pick({DType::kInt8, DType::kFloat8, DType::kFloat8E5M2});
  call.rule.largest_code = largest_code(code);
  call.rule.ceiling = ordinary || random.one_in(2) ? 3e38f : 0.7f;
  call.rule.fine_grained = random.one_in(3);
  call.rule.power_of_two = random.one_in(3);
  call.block_rows = huge                   ? 8250
                    : call.rule.fastdeploy ? 1
                                           : random.pick<int64_t>({1, random.between(1, rows)});
  call.block_columns =
      std::min(columns, huge ? 1 + 128 * seed
                             : random.pick<int64_t>({128, 128, columns, random.between(1, 200)}));
  call.per_tensor = !huge && !call.rule.fastdeploy && random.one_in(6);

  const Owned live_rows(DType::kInt32, {b}, random), ends(DType::kInt64, {2}, random);
  const Owned smooth(dtype, {2, columns}, random);
  if (!ordinary && call.rule.fastdeploy) {
    set_integer(live_rows.at(0), DType::kInt32, random.between(0, rows));
    call.live_rows = live_rows;
  } else if (!ordinary && random.one_in(2)) {
    set_integer(ends.at(0), DType::kInt64, random.between(0, a * b * rows));
    set_integer(ends.at(1), DType::kInt64, a * b * rows);
    call.smooth = smooth;
    call.group_ends = ends;
  }
  compare(kernels, portable, call, code, random, ordinary);
}

// Every 16-bit input, in blocks that hold a wide range of sizes.
void check_every_half(const Kernels& kernels, const Kernels& portable) {
  Random random(0);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Owned x(dtype, {1, 1, 512, 128}, random);
    for (int64_t i = 0; i < 65536; ++i) {
      const int64_t bits = (i & ~4095) | (i & 127) << 5 | (i >> 7 & 31);
      set_integer(x.at(0, 0, i / 128) + i % 128 * x.stride[3], dtype, bits);
    }
    for (const DType code : {DType::kInt8, DType::kFloat8, DType::kFloat8E5M2}) {
      const npu_ops::ScaleRule rule{false, largest_code(code), 3e38f, false, false};
      compare(kernels, portable, {x, {}, {}, 1, 128, false, rule, {}, {}, {}}, code, random, false);
    }
  }
}

}  // namespace selftest
