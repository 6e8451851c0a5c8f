#include "python/dlpack.h"

namespace npu_ops {
namespace {

DType dtype_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(dtype.code);
  if (code == Code::Int && dtype.bits == 8) return DType::kInt8;
  if ((code == Code::UInt || code == Code::Bool) && dtype.bits == 8) return DType::kUInt8;
  if (code == Code::Int && dtype.bits == 16) return DType::kInt16;
  if ((code == Code::Int || code == Code::UInt) && dtype.bits == 32) return DType::kInt32;
  if (code == Code::Int && dtype.bits == 64) return DType::kInt64;
  if (code == Code::Float8_E4M3FN) return DType::kFloat8;
  if (code == Code::Float8_E5M2) return DType::kFloat8E5M2;
  if (code == Code::Float8_E8M0FNU) return DType::kE8M0;
  if (code == Code::Bfloat && dtype.bits == 16) return DType::kBFloat16;
  if (code == Code::Float && dtype.bits == 16) return DType::kFloat16;
  if (code == Code::Float && dtype.bits == 32) return DType::kFloat32;
  if (code == Code::Float && dtype.bits == 64) return DType::kFloat64;
  throw std::invalid_argument("the kernels do not know this dtype");
}

}  // namespace

void find_torch() {
  const nb::object tensor = nb::module_::import_("torch").attr("Tensor");
  tensor_type = tensor.inc_ref();
  dtype_type = nb::object(nb::module_::import_("torch").attr("dtype")).release();
  is_neg = nb::object(tensor.attr("is_neg")).release();
  to_dlpack = nb::object(nb::module_::import_("torch.utils.dlpack").attr("to_dlpack")).release();
}

Tensor view_of(nb::handle handle) {
  Tensor view;
  const Exported tensor(handle);
  if (!tensor.on_cpu() || tensor->ndim > Tensor::kMaxRank || (!tensor->data && tensor.reach())) {
    throw std::invalid_argument("the kernels take CPU tensors with storage and up to 4 dimensions");
  }
  view.data = tensor.address();
  view.dtype = dtype_of(tensor->dtype);
  for (int axis = 0; axis < tensor->ndim; ++axis) {
    view.shape[axis] = tensor->shape[axis];
    view.stride[axis] = tensor->strides[axis] * tensor.item_bytes();
  }
  return view;
}

}  // namespace npu_ops
