"""The back ends, in the order that they are tried."""

from npu_ops.backends import cpu, reference

BACKENDS = {backend.name: backend for backend in (cpu.BACKEND, reference.BACKEND)}

# Valid names for `backend=` that have no kernels in this version.
ABSENT = ("torch_npu", "pypto", "triton")
