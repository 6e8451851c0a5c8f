// npu_ops._C. Private: npu_ops/ops checks shapes and dtypes before anything reaches it.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "isa/registry.h"
#include "python/entries.h"
#include "python/tensors.h"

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

// A kernel call with everything fixed but the tensors' addresses, so that it can be run again.
class Launch {
 public:
  Launch(std::string_view kernel, nb::tuple tensors, nb::tuple options, std::string_view isa)
      : entry_(find_entry(kernel)), kernels_(kernels_of(isa)) {
    for (nb::handle tensor : tensors) tensors_.push_back(view_of(tensor));
    for (nb::handle option : options) {
      if (nb::isinstance<nb::float_>(option)) {
        options_.reals.push_back(nb::cast<double>(option));
      } else {
        options_.integers.push_back(nb::cast<int64_t>(nb::int_(option)));
      }
    }
  }

  // Takes one address for each tensor that was not None.
  void run(const std::vector<uintptr_t>& addresses, int threads) const {
    std::vector<Tensor> tensors = tensors_;
    size_t next = 0;
    for (Tensor& tensor : tensors) {
      if (tensor.given()) tensor.data = reinterpret_cast<char*>(addresses.at(next++));
    }
    const nb::gil_scoped_release released;
    entry_(kernels_, tensors, options_, threads);
  }

 private:
  const Entry entry_;
  const Kernels& kernels_;
  std::vector<Tensor> tensors_;
  Options options_;
};

int64_t run_at_limit(nb::handle like, int64_t rounds, std::string_view isa) {
  return scorer_for(kernels_of(isa), view_of(like).dtype).run_at_limit(rounds);
}

}  // namespace

NB_MODULE(_C, module) {
  // Launches sit in caches that torch's registry keeps until the process ends.
  nb::set_leak_warnings(false);
  find_torch();
  nb::exception<OutOfRange>(module, "OutOfRange", PyExc_ValueError);
  nb::class_<Launch>(module, "Launch")
      .def(nb::init<std::string_view, nb::tuple, nb::tuple, std::string_view>())
      .def("run", &Launch::run);
  module.attr("compiler") = kCompiler;
  module.def("instruction_sets", list_instruction_sets);
  module.def("inspect", inspect);
  module.def("run_at_limit", run_at_limit);
}

}  // namespace npu_ops
