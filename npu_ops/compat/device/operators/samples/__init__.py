"""Seeded calls of the emulated operators, for `check --vendor` and for the tests."""

from npu_ops.compat.device.operators.samples import (  # noqa: F401
    attention,
    experts,
    layers,
    prologs,
    v4,
)
from npu_ops.compat.device.operators.samples.drawing import Sample, samples_of

__all__ = ["Sample", "samples_of"]
