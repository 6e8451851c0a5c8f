// The key of the launch cache.
#pragma once

#include "python/dlpack.h"

namespace npu_ops {

// Returns (signature, addresses) for an op's arguments, of which the first `written` are outputs.
// The signature is bytes that hold everything but the tensors' addresses and contents: dtypes,
// shapes, strides, which tensors share an address, plain values and our environment variables.
// On a GPU it also holds the device, each tensor's alignment and how far apart overlapping ones
// are. Returns None for anything unusual: a subclass, another device, a lazy negation, an empty
// tensor, or an output that overlaps another.
nb::object inspect(nb::tuple arguments, size_t written, bool on_gpu);

}  // namespace npu_ops
