"""Lets tests that make CPU tensors run on the triton back end's real kernels."""

import pytest
import torch


def mirrored(run):
    """Run a kernel on a GPU's copy of the call, with the same strides and shared memory."""

    def run_on_gpu(call):
        copies = {}

        def moved(value):
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                return type(value)(*map(moved, value))
            if not torch.is_tensor(value):
                return value
            storage = value.untyped_storage()
            if storage.nbytes() > 1 << 26:
                pytest.skip("too large to mirror")
            if storage._cdata not in copies:
                host = torch.empty(0, dtype=torch.uint8).set_(storage)
                copies[storage._cdata] = host, host.cuda(), host.cuda()
            view = value.storage_offset(), value.shape, value.stride()
            room = copies[storage._cdata][1].untyped_storage()
            return torch.empty(0, dtype=value.dtype, device="cuda").set_(room, *view)

        if call.device.type == "cuda":
            return run(call)
        run(moved(call))
        for host, after, before in copies.values():
            if not torch.equal(after, before):
                host.copy_(after)

    return run_on_gpu
