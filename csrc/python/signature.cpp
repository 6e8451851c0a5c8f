#include "python/signature.h"

#include <cstdlib>
#include <string>
#include <vector>

namespace npu_ops {
namespace {

struct Extent {
  uintptr_t first = 0, last = 0;

  bool overlaps(const Extent& other) const { return first < other.last && other.first < last; }
};

class Signature {
 public:
  explicit Signature(bool on_gpu) : on_gpu_(on_gpu) { bytes_.reserve(1024); }

  // Returns false for an argument that has no signature.
  bool add_argument(nb::handle argument, Extent& extent) {
    if (argument.is_none()) {
      add('n');
    } else if (argument.type().is(tensor_type) || argument.type().is(parameter_type)) {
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

  void add_overlap(size_t argument, size_t earlier, uintptr_t distance) {
    add('=');
    add(argument);
    add(earlier);
    add(distance);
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
    const auto device = on_gpu_ ? nb::device::cuda::value : nb::device::cpu::value;
    if (tensor->device.device_type != device || !tensor->data || is_neg(argument).is(Py_True))
      return false;
    extent.first = reinterpret_cast<uintptr_t>(tensor.address());
    extent.last = extent.first + tensor.reach();
    add('t');
    if (on_gpu_) {
      add(tensor->device.device_id);
      add(static_cast<char>(extent.first % 16));
    }
    add(tensor->dtype);
    add(tensor->ndim);
    add(tensor->shape, tensor->ndim);
    add(tensor->strides, tensor->ndim);
    return extent.first != extent.last;
  }

  const bool on_gpu_;
  std::string bytes_;
};

}  // namespace

nb::object inspect(nb::tuple arguments, size_t written, bool on_gpu) {
  Signature signature(on_gpu);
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
  signature.add_text(std::getenv(on_gpu ? "NPU_OPS_CHECK" : "NPU_OPS_CPU_ISA"));

  nb::list addresses;
  for (size_t i = 0; i < extents.size(); ++i) {
    for (size_t earlier = 0; extents[i].first && earlier < i; ++earlier) {
      if (!extents[earlier].overlaps(extents[i])) continue;
      if (earlier < written && i >= written) return nb::none();
      const uintptr_t distance = extents[i].first - extents[earlier].first;
      // The parts of a packed cache lie among each other.
      if (on_gpu || distance == 0 || i < written) signature.add_overlap(i, earlier, distance);
    }
    addresses.append(extents[i].first);
  }
  return nb::make_tuple(signature.bytes(), addresses);
}

}  // namespace npu_ops
