"""Finds the ops that run on the reference. One that has no other kernel does so with no warning."""

from contextlib import contextmanager
from unittest import mock

from npu_ops.backends.interface import Backend


@contextmanager
def reference_ops_on_npu():
    def run(backend, op, call):
        if backend.name == "reference" and call.device.type == "npu":
            seen.add(op)
        return real(backend, op, call)

    seen, real = set(), Backend.run
    with mock.patch.object(Backend, "run", run):
        yield seen
