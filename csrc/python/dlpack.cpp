#include "python/dlpack.h"

namespace npu_ops {
namespace {

// The start of DLPack's DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  void *older_api, *allocate, *export_managed, *import_managed;
  decltype(describe_tensor) describe;
};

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
  parameter_type = nb::object(nb::module_::import_("torch.nn").attr("Parameter")).release();
  const nb::object capsule = tensor.attr("__dlpack_c_exchange_api__");
  const auto* api =
      static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api) throw nb::python_error();
  if (api->major_version != 1)
    throw nb::import_error("this torch has an unknown version of DLPack");
  describe_tensor = api->describe;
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
