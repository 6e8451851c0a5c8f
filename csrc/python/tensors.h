// Reads torch tensors through DLPack, so that the build needs no torch.
#pragma once

#include <nanobind/nanobind.h>

#include "core/tensor.h"

namespace npu_ops {

namespace nb = nanobind;

// Called once, at import.
void find_torch();

// A view of a CPU tensor, or an absent Tensor for None. The caller keeps the tensor alive.
Tensor view_of(nb::handle tensor);

// Returns (signature, addresses) for an op's arguments, of which the first `written` are outputs.
// The signature is bytes that hold everything but the tensors' addresses and contents: dtypes,
// shapes, strides, which tensors share an address, plain values and our environment variables.
// Returns None for anything unusual: a subclass, another device, a lazy negation, an empty tensor,
// or an output that overlaps another.
nb::object inspect(nb::tuple arguments, size_t written);

}  // namespace npu_ops
