#include "python/tensors.h"

#include <nanobind/ndarray.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace npu_ops {
namespace {

using DLTensor = nb::dlpack::dltensor;

// Never released: they outlive this module.
nb::handle tensor_type, dtype_type, to_dlpack, is_neg;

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
  if (code == Code::Bfloat && dtype.bits == 16) return DType::kBFloat16;
  if (code == Code::Float && dtype.bits == 16) return DType::kFloat16;
  if (code == Code::Float && dtype.bits == 32) return DType::kFloat32;
  if (code == Code::Float && dtype.bits == 64) return DType::kFloat64;
  throw std::invalid_argument("the kernels do not know this dtype");
}

struct Extent {
  uintptr_t first = 0, last = 0;

  bool overlaps(const Extent& other) const { return first < other.last && other.first < last; }
};

class Signature {
 public:
  Signature() { bytes_.reserve(1024); }

  // Returns false for an argument that has no signature.
  bool add_argument(nb::handle argument, Extent& extent) {
    if (argument.is_none()) {
      add('n');
    } else if (argument.type().is(tensor_type)) {
      return add_tensor(argument, extent);
    } else if (int64_t number; PyLong_Check(argument.ptr())) {
      if (!nb::try_cast(nb::int_(argument), number)) return false;
      add('i');
      add(number);
    } else if (PyFloat_Check(argument.ptr())) {
      add('f');
      add(PyFloat_AsDouble(argument.ptr()));
    } else if (argument.type().is(dtype_type)) {
      add('d');
      add(argument.ptr());  // there is one object for each dtype
    } else if (nb::isinstance<nb::str>(argument)) {
      add_text(nb::borrow<nb::str>(argument).c_str());
    } else if (PyList_CheckExact(argument.ptr())) {
      add('l');
      add(nb::len(argument));
      for (nb::handle item : nb::borrow<nb::list>(argument)) {
        if (!PyLong_Check(item.ptr()) || !add_argument(item, extent)) return false;
      }
    } else {
      return false;
    }
    return true;
  }

  void add_text(const char* text) {
    add('s');
    bytes_.append(text ? text : "").push_back('\0');
  }

  void add_same_address(size_t argument, size_t earlier) {
    add('=');
    add(argument);
    add(earlier);
  }

  nb::bytes bytes() const { return nb::bytes(bytes_.data(), bytes_.size()); }

 private:
  template <class T>
  void add(const T& value) {
    add(&value, 1);
  }
  template <class T>
  void add(const T* values, size_t count) {
    bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }

  bool add_tensor(nb::handle argument, Extent& extent) {
    const Exported tensor(argument);
    if (!tensor.on_cpu() || !tensor->data || is_neg(argument).is(Py_True)) return false;
    extent.first = reinterpret_cast<uintptr_t>(tensor.address());
    extent.last = extent.first + tensor.reach();
    add('t');
    add(tensor->dtype);
    add(tensor->ndim);
    add(tensor->shape, tensor->ndim);
    add(tensor->strides, tensor->ndim);
    return extent.first != extent.last;
  }

  std::string bytes_;
};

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
  if (handle.is_none()) return view;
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

nb::object inspect(nb::tuple arguments, size_t written) {
  Signature signature;
  std::vector<Extent> extents(arguments.size());
  try {
    for (size_t i = 0; i < extents.size(); ++i) {
      if (!signature.add_argument(arguments[i], extents[i])) return nb::none();
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nb::none();  // DLPack cannot describe it; the op's own checks will say why
  }
  signature.add_text(std::getenv("NPU_OPS_BACKEND"));
  signature.add_text(std::getenv("NPU_OPS_CPU_ISA"));

  nb::list addresses;
  for (size_t i = 0; i < extents.size(); ++i) {
    for (size_t earlier = 0; extents[i].first && earlier < i; ++earlier) {
      if (earlier < written && extents[earlier].overlaps(extents[i])) return nb::none();
      if (extents[earlier].first == extents[i].first) signature.add_same_address(i, earlier);
    }
    addresses.append(extents[i].first);
  }
  return nb::make_tuple(signature.bytes(), addresses);
}

}  // namespace npu_ops
