"""The back ends, in the order that they are tried."""

from npu_ops.backends import cpu, pypto, reference, torch_npu, triton

_IN_ORDER = cpu.BACKEND, torch_npu.BACKEND, pypto.BACKEND, triton.BACKEND, reference.BACKEND
BACKENDS = {backend.name: backend for backend in _IN_ORDER}
