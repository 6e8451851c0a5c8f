"""What our Gluon kernels share. Import it only where `runtime.has_gluon` holds."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy

# Triton has renamed both since 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def wait_for_previous_kernel() -> None:
    """As in dependent_launch.py."""
    code: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    gl.inline_asm_elementwise(code, "=r", [], gl.int32, False, 1)
