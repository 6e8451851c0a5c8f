// npu_ops._C. Private: npu_ops/ops checks shapes and dtypes before anything reaches it.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "isa/registry.h"
#include "python/arguments.h"
#include "python/signature.h"

namespace npu_ops {
namespace {

#if defined(__clang__)
constexpr char kCompiler[] = "Clang " __clang_version__;
#else
constexpr char kCompiler[] = "GCC " __VERSION__;
#endif

nb::list list_instruction_sets() {
  nb::list sets;
  for (const Isa& isa : instruction_sets()) sets.append(nb::make_tuple(isa.name, isa.supported));
  return sets;
}

const Kernels& kernels_of(std::string_view name) {
  for (const Isa& isa : instruction_sets()) {
    if (isa.name == name && isa.supported) return *isa.kernels;
  }
  throw std::invalid_argument("this CPU lacks the instruction set");
}

nb::list list_key_formats() {
  nb::list formats;
  for (const KeyFormat& format : kKeyFormats) {
    const int scale_bytes = format.scale_dtype == DType::kNone ? 0 : item_bytes(format.scale_dtype);
    formats.append(nb::make_tuple(format.name, item_bytes(format.storage), format.bits,
                                  format.scale_group, scale_bytes, format.inline_scales));
  }
  return formats;
}

Arguments::Value value_of(nb::handle value) {
  if (value.is_none()) return Tensor{};
  if (PyLong_Check(value.ptr())) return nb::cast<int64_t>(nb::int_(value));
  if (PyFloat_Check(value.ptr())) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return std::string(nb::cast<std::string_view>(value));
  if (nb::isinstance<nb::tuple>(value)) return nb::cast<std::vector<double>>(value);
  return view_of(value);
}

// A kernel call with everything fixed but the tensors' addresses, so that it can be run again.
class Launch {
 public:
  Launch(std::string_view kernel, nb::dict arguments, std::string_view isa)
      : kernels_(kernels_of(isa)) {
    for (const auto [name, argument] : arguments) {
      Arguments::Value value = value_of(argument);
      if (const Tensor* tensor = std::get_if<Tensor>(&value); tensor && tensor->given()) {
        addresses.push_back(reinterpret_cast<uintptr_t>(tensor->data));
      }
      arguments_.add(nb::cast<std::string_view>(name), std::move(value));
    }
    runner_ = Binding::bind(kernel, arguments_);
  }

  void run(const std::vector<uintptr_t>& given, int threads) const {
    const nb::gil_scoped_release released;
    runner_(kernels_, given, threads);
  }

  // Of the tensors that it was built with. `run` takes as many, in the same order.
  std::vector<uintptr_t> addresses;

 private:
  const Kernels& kernels_;
  Arguments arguments_;
  Runner runner_;
};

int64_t run_at_limit(nb::handle like, int64_t rounds, std::string_view isa) {
  return scorer_for(kernels_of(isa), format_of(view_of(like).dtype), 1).run_at_limit(rounds);
}

}  // namespace

NB_MODULE(_C, module) {
  // Launches sit in caches that torch's registry keeps until the process ends.
  nb::set_leak_warnings(false);
  find_torch();
  nb::exception<OutOfRange>(module, "OutOfRange", PyExc_ValueError);
  nb::class_<Launch>(module, "Launch")
      .def(nb::init<std::string_view, nb::dict, std::string_view>())
      .def_ro("addresses", &Launch::addresses)
      .def("run", &Launch::run);
  module.attr("compiler") = kCompiler;
  module.def("instruction_sets", list_instruction_sets);
  module.def("key_formats", list_key_formats);
  module.def("inspect", inspect);
  module.def("run_at_limit", run_at_limit);
}

}  // namespace npu_ops
