"""The back ends, in the order that they are tried."""

from npu_ops.backends import cpu, pypto, reference, torch_npu

_IN_ORDER = cpu.BACKEND, torch_npu.BACKEND, pypto.BACKEND, reference.BACKEND
BACKENDS = {backend.name: backend for backend in _IN_ORDER}

# Valid names for `backend=` that have no kernels in this version.
ABSENT = ("triton",)
