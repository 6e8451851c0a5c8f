#include "support.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace selftest {
namespace {

struct Format {
  int exponent_bits, mantissa_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t code(bool negative, int power, uint64_t mantissa) const {
    const uint64_t head = (uint64_t{negative} << exponent_bits) + bias() + power;
    return head << mantissa_bits | (mantissa & ((uint64_t{1} << mantissa_bits) - 1));
  }
};

Format bit_layout_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8:
      return {4, 3};
    case DType::kFloat8E5M2:
      return {5, 2};
    case DType::kBFloat16:
      return {8, 7};
    case DType::kFloat16:
      return {5, 10};
    case DType::kFloat32:
      return {8, 23};
    default:
      return {11, 52};
  }
}

}  // namespace

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

double value_at(const char* address, DType dtype) {
  if (dtype == DType::kInt8) return static_cast<int8_t>(*address);
  if (dtype == DType::kE8M0) return std::ldexp(1, static_cast<uint8_t>(*address) - 127);
  uint64_t code = 0;
  std::memcpy(&code, address, item_bytes(dtype));
  const Format format = bit_layout_of(dtype);
  const uint64_t one = uint64_t{1} << format.mantissa_bits, mantissa = code & (one - 1);
  const int top = (1 << format.exponent_bits) - 1, exponent = code >> format.mantissa_bits & top;
  const double sign = code >> format.mantissa_bits >> format.exponent_bits ? -1 : 1;
  if (exponent == top && dtype != DType::kFloat8) return mantissa ? NAN : sign * INFINITY;
  if (exponent == top && mantissa == 7) return NAN;
  const int power = std::max(exponent, 1) - format.bias() - format.mantissa_bits;
  return sign * std::ldexp(exponent ? one + mantissa : mantissa, power);
}

void set_integer(char* address, DType dtype, int64_t value) {
  std::memcpy(address, &value, item_bytes(dtype));
}

Owned::Owned(DType item, std::initializer_list<int64_t> sizes, Random& random, Layout layout) {
  dtype = item;
  int64_t reach = item_bytes(dtype);
  for (int axis = sizes.size() - 1; axis >= 0; --axis) {
    shape[axis] = sizes.begin()[axis];
    stride[axis] = reach + (layout == kSomeGaps && random.one_in(5) ? item_bytes(dtype) : 0);
    reach = shape[axis] && reach ? reach + (shape[axis] - 1) * stride[axis] : 0;
  }
  bytes_.resize(reach);
  for (char& byte : bytes_) byte = random.bits();
  data = bytes_.data();
}

void Owned::fill_exact(Random& random) {
  if (dtype == DType::kInt8) return;
  const Format format = bit_layout_of(dtype);
  for (size_t byte = 0; byte < bytes_.size(); byte += item_bytes(dtype)) {
    const uint32_t bits = random.bits();
    const uint64_t mantissa = uint64_t{bits >> 2 & 7} << (format.mantissa_bits - 3);
    set_integer(data + byte, dtype, format.code(bits & 1, 3 + (bits >> 1 & 1), mantissa));
  }
}

void Owned::fill_factors(Random& random) {
  if (dtype == DType::kE8M0) {
    for (char& byte : bytes_) byte = random.between(random.one_in(20) ? 120 : 126, 127);
    return;
  }
  for (size_t byte = 0; byte < bytes_.size(); byte += item_bytes(dtype)) {
    const uint64_t bits = random.bits() * 0x100000001ull;
    set_integer(data + byte, dtype,
                bit_layout_of(dtype).code(bits & 1, (bits >> 1) % 3 - 1, bits >> 4));
  }
}

std::vector<int32_t> best_positions(const float* scores, int64_t first, int64_t last, int64_t k,
                                    bool sorted) {
  std::vector<int32_t> order(std::max<int64_t>(0, last - first));
  std::iota(order.begin(), order.end(), first);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) {
    return scores[a] > scores[b] || (std::isnan(scores[b]) && !std::isnan(scores[a]));
  });
  order.resize(std::min<int64_t>(k, order.size()));
  if (!sorted) std::sort(order.begin(), order.end());
  order.resize(k, -1);
  return order;
}

}  // namespace selftest
