// A launch's arguments, by name, and the bindings that read them into each op's struct.
// Names are resolved once, when the launch is built. Nothing here needs Python's headers.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/interface.h"
#include "ops/batch.h"
#include "ops/kv_cache/stored_rows.h"

namespace npu_ops {

class Arguments {
 public:
  using Value = std::variant<Tensor, int64_t, double, std::string, std::vector<double>>;

  // A tensor that Python gave as None is an absent Tensor. Each of the others has an address at run
  // time, in the order that they were added.
  void add(std::string_view name, Value value);
  void check_all_were_read() const;

  // Each throws if there is no such argument. A Tensor must be a member of the binding's struct.
  void read(std::string_view name, Tensor& field);
  void read(std::string_view name, int64_t& field) { field = find<int64_t>(name); }
  void read(std::string_view name, bool& field) { field = find<int64_t>(name) != 0; }
  void read(std::string_view name, double& field) { field = find<double>(name); }
  void read(std::string_view name, float& field) { field = find<double>(name); }
  void read(std::string_view name, const double*& field) {
    field = find<std::vector<double>>(name).data();
  }
  void read(std::string_view name, FormatId& field);
  // What `batch_arguments` in npu_ops/backends/cpu/extension.py gives.
  void read(BatchLayout& field, const std::string& prefix = "");
  // What `rows_arguments` there gives.
  void read(std::string_view name, StoredRows& field);
  const std::string& text(std::string_view name) { return find<std::string>(name); }

  // Where a tensor lies in the struct that begins at `call`, and which address it takes.
  struct TensorField {
    size_t offset, address;
  };
  std::vector<TensorField> tensor_fields(const void* call, size_t size) const;

 private:
  struct Item {
    std::string name;
    Value value;
    size_t address;
    bool was_read = false;
  };

  Item& find(std::string_view name);
  template <class T>
  const T& find(std::string_view name) {
    if (const T* value = std::get_if<T>(&find(name).value)) return *value;
    throw std::invalid_argument("the kernel argument " + std::string(name) + " has the wrong type");
  }

  std::vector<Item> items_;
  size_t addresses_ = 0;
  std::vector<std::pair<const Tensor*, size_t>> tensors_read_;
};

using Runner = std::function<void(const Kernels&, const std::vector<uintptr_t>&, int threads)>;

// Defining one at namespace scope makes a kernel known to Python under `name`.
class Binding {
 public:
  template <class Call>
  Binding(const char* name, void (*read)(Arguments&, Call&),
          void (*run)(const Kernels&, const Call&, int threads)) {
    add(name, [=](Arguments& arguments) -> Runner {
      Call bound{};
      read(arguments, bound);
      return [bound, run, fields = arguments.tensor_fields(&bound, sizeof bound)](
                 const Kernels& kernels, const std::vector<uintptr_t>& addresses, int threads) {
        Call call = bound;
        for (const auto& [offset, address] : fields) {
          reinterpret_cast<Tensor*>(reinterpret_cast<char*>(&call) + offset)->data =
              reinterpret_cast<char*>(addresses.at(address));
        }
        run(kernels, call, threads);
      };
    });
  }

  // `arguments` must outlive the result.
  static Runner bind(std::string_view name, Arguments& arguments);

 private:
  static void add(const char* name, std::function<Runner(Arguments&)> binder);
};

}  // namespace npu_ops
