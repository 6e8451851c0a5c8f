// Reads torch tensors through DLPack, so that the build needs no torch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "core/tensor.h"

namespace npu_ops {

namespace nb = nanobind;
using DLTensor = nb::dlpack::dltensor;

// Set by find_torch, at import. Never released: they outlive this module.
inline nb::handle tensor_type, dtype_type, to_dlpack, is_neg;
void find_torch();

// Keeps a tensor's description alive. Reading the capsule directly is several times quicker than
// nanobind's ndarray, and cannot copy.
class Exported {
 public:
  explicit Exported(nb::handle tensor) : capsule_(to_dlpack(tensor)) {
    described_ = static_cast<DLTensor*>(PyCapsule_GetPointer(capsule_.ptr(), "dltensor"));
    if (!described_) throw nb::python_error();
  }

  const DLTensor* operator->() const { return described_; }
  bool on_cpu() const { return described_->device.device_type == nb::device::cpu::value; }
  char* address() const { return static_cast<char*>(described_->data) + described_->byte_offset; }
  int64_t item_bytes() const { return described_->dtype.bits / 8; }

  // From the first element to the end of the last, or 0 if there is none.
  int64_t reach() const {
    int64_t items = 1;
    for (int axis = 0; axis < described_->ndim; ++axis) {
      if (described_->shape[axis] == 0) return 0;
      items += (described_->shape[axis] - 1) * described_->strides[axis];
    }
    return items * item_bytes();
  }

 private:
  nb::object capsule_;
  const DLTensor* described_;
};

// A view of a CPU tensor. The caller keeps the tensor alive.
Tensor view_of(nb::handle tensor);

}  // namespace npu_ops
