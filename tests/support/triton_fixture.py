"""The triton back end under the ordinary tests: on a GPU if there is one, or else interpreted."""

import importlib.util
import os

import pytest
import torch

from support.on_gpu import mirrored

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
NAMES = ["triton"] if importlib.util.find_spec("triton") else []
MOST_INTERPRETED_PROGRAMS = 100


def use(monkeypatch, may_refuse=False):
    """A refusal fails the test, unless it is marked. A call too large to interpret skips it."""
    from npu_ops import dispatch
    from npu_ops.backends import BACKENDS

    real_reason, backend = dispatch.unsupported_reason, BACKENDS["triton"]

    def unsupported_reason(name, *rest):
        if (reason := real_reason(name, *rest)) and name == "triton":
            (pytest.skip if may_refuse else pytest.fail)(f"triton refuses: {reason}")
        return reason

    monkeypatch.setattr(dispatch, "unsupported_reason", unsupported_reason)
    if HAS_GPU:
        for op, kernel in backend.kernels.items():
            monkeypatch.setitem(backend.kernels, op, kernel._replace(run=mirrored(kernel.run)))
        monkeypatch.setitem(BACKENDS, "triton", backend._replace(simulator=lambda: "GPU"))
    else:
        _limit_the_interpreter(monkeypatch)


def _limit_the_interpreter(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    real, real_call, launched = InterpretedFunction.run, InterpretedFunction.__call__, []

    def run(self, *arguments, grid, **options):
        launched.append(torch.Size(grid).numel())
        if sum(launched) > MOST_INTERPRETED_PROGRAMS:
            pytest.skip("too large for Triton's interpreter")
        return real(self, *arguments, grid=grid, **options)

    def call(self, *arguments, **options):
        """Triton patches its language again on each inner call, which takes most of its time."""
        if self.fn.__module__.startswith("npu_ops"):
            return self.rewrite()(*arguments, **options)
        return real_call(self, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(InterpretedFunction, "__call__", call)
