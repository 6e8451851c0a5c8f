// A borrowed, strided view of a tensor. The kernels know nothing else of torch or Python.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace npu_ops {

enum class DType {
  kNone,
  kInt8,
  kUInt8,  // bool too
  kInt16,
  kInt32,
  kInt64,
  kFloat8,  // e4m3fn
  kFloat8E5M2,
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kE8M0  // a power of two
};

constexpr int item_bytes(DType dtype) {
  if (dtype == DType::kInt64 || dtype == DType::kFloat64) return 8;
  if (dtype == DType::kInt32 || dtype == DType::kFloat32) return 4;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kInt16 ? 2 : 1;
}

// A length, range or page id that would lead outside its tensor. Thrown before any write.
struct OutOfRange : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Tensor {
  static constexpr int kMaxRank = 4;

  char* data = nullptr;
  DType dtype = DType::kNone;
  int64_t shape[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};  // in bytes

  bool given() const { return dtype != DType::kNone; }

  char* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2];
  }

  template <class T>
  T* items() const {
    return reinterpret_cast<T*>(data);
  }

  int64_t integer(int64_t i, int64_t j = 0, int64_t k = 0) const { return integer_at(at(i, j, k)); }

  int64_t integer_at(const char* address) const {
    return dtype == DType::kInt32 ? read<int32_t>(address) : read<int64_t>(address);
  }

 private:
  template <class T>
  static T read(const char* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
  }
};

}  // namespace npu_ops
