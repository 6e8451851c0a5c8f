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
MOST_INTERPRETED_PROGRAMS, INTERPRETED_SEEDS = 100, 8


def is_wanted(item):
    """The interpreter is slow, so it gets the first seeds of each property test."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    if HAS_GPU or "triton" not in (given.get("backend"), given.get("path")):
        return True
    return given.get("seed", 0) < INTERPRETED_SEEDS and given.get("threads", 1) == 1


def use(monkeypatch, may_refuse=False):
    """A refusal fails the test, unless it is marked. A call too large to interpret skips it."""
    from npu_ops import dispatch
    from npu_ops.backends import BACKENDS

    real_why_not, backend = dispatch.why_not, BACKENDS["triton"]

    def why_not(name, *rest):
        if (reason := real_why_not(name, *rest)) and name == "triton":
            (pytest.skip if may_refuse else pytest.fail)(f"triton refuses: {reason}")
        return reason

    monkeypatch.setattr(dispatch, "why_not", why_not)
    if HAS_GPU:
        kernels = {op: x._replace(run=mirrored(x.run)) for op, x in backend.kernels.items()}
        monkeypatch.setitem(
            BACKENDS, "triton", backend._replace(kernels=kernels, simulator=lambda: "GPU")
        )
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
