// Reads torch tensors through DLPack, so that the build needs no torch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "core/tensor.h"

namespace npu_ops {

namespace nb = nanobind;
using DLTensor = nb::dlpack::dltensor;

// Set by find_torch, at import. Never released: they outlive this module.
inline nb::handle tensor_type, parameter_type, dtype_type, is_neg;
inline int (*describe_tensor)(void* tensor, DLTensor* out);
void find_torch();

// A tensor's description, which borrows its shape and strides. DLPack's C exchange interface fills
// it several times faster than an export to a capsule, and cannot copy.
class Exported {
 public:
  explicit Exported(nb::handle tensor) {
    if (!nb::isinstance(tensor, tensor_type)) throw nb::type_error("the kernels expected a tensor");
    if (describe_tensor(tensor.ptr(), &described_) != 0) throw nb::python_error();
  }

  const DLTensor* operator->() const { return &described_; }
  bool on_cpu() const { return described_.device.device_type == nb::device::cpu::value; }
  char* address() const { return static_cast<char*>(described_.data) + described_.byte_offset; }
  int64_t item_bytes() const { return described_.dtype.bits / 8; }

  // From the first element to the end of the last, or 0 if there is none.
  int64_t reach() const {
    int64_t items = 1;
    for (int axis = 0; axis < described_.ndim; ++axis) {
      if (described_.shape[axis] == 0) return 0;
      items += (described_.shape[axis] - 1) * described_.strides[axis];
    }
    return items * item_bytes();
  }

 private:
  DLTensor described_;
};

// A view of a CPU tensor. The caller keeps the tensor alive.
Tensor view_of(nb::handle tensor);

}  // namespace npu_ops
