"""Damages a valid call. The kernels must refuse it when the reference does, and else agree."""

import math
import random

import torch
from torch.utils._pytree import tree_leaves

import npu_ops
from npu_ops._core.op import OPS
from npu_ops._core.samples import SAMPLES, Sampler
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu.extension import USABLE_ISAS, forced_isa

from support.inputs import indexer as indexer_inputs

INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 15, 16, 17, 257, 2**31, 2**32 + 1, 2**63 - 1]
REALS = [math.nan, math.inf, -math.inf, -0.0, -1.0, 1e-45, 1e-320, 3e38, 1e300]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half]
DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
EXACT = ("topk", "quant", "slots", "mask")  # the others may round or break ties in their own way
WRITTEN = ("out", "cache", "scale_cache", "key_cache", "key_scale_cache", "state")


def resized(tensor, axis, size):
    if tensor.shape[axis] == 0:
        return tensor.new_zeros(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return tensor[(slice(None),) * axis + (torch.arange(size) % tensor.shape[axis],)]


def with_wild_entries(tensor, pick):
    tensor, is_real = (
        tensor.clone(memory_format=torch.contiguous_format),
        tensor.is_floating_point(),
    )
    for _ in range(pick.randint(1, 3) if tensor.numel() else 0):
        wild = torch.tensor(
            pick.choice(REALS if is_real else INTEGERS), dtype=torch.double if is_real else None
        )
        tensor.view(-1)[pick.randrange(tensor.numel())] = wild.to(tensor.dtype)
    return tensor


def damaged_tensor(tensor, pick):
    if tensor.ndim == 0:
        return tensor[None]
    axis = pick.randrange(tensor.ndim)
    size = tensor.shape[axis]
    return pick.choice(
        [
            lambda: with_wild_entries(tensor, pick),
            lambda: with_wild_entries(tensor, pick),
            lambda: (
                indexer_inputs.scattered(tensor, pick)
                if tensor.dtype.is_signed and tensor.dtype != torch.int16
                else tensor
            ),
            lambda: resized(
                tensor, axis, pick.choice([0, 1, max(0, size - 1), size + 1, 2 * size])
            ),
            lambda: tensor.narrow(axis, 0, min(1, size)).expand(tensor.shape),
            lambda: tensor.to(pick.choice(DTYPES)),
            lambda: (
                tensor.unsqueeze(axis)
                if pick.random() < 0.5 or not size
                else tensor.select(axis, 0)
            ),
            lambda: None,
        ]
    )()


def damaged(value, pick):
    if torch.is_tensor(value):
        return damaged_tensor(value, pick)
    if isinstance(value, tuple):
        parts = (damaged(each, pick) if pick.random() < 0.5 else each for each in value)
        return getattr(value, "_make", tuple)(parts)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return pick.choice(INTEGERS if isinstance(value, int) else REALS)
    return pick.choice([*indexer_inputs.LAYOUTS, None, *DTYPES[:3]])


def make(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    op, draw, _ = SAMPLES[pick.choice([x for x in SAMPLES if x in BACKENDS["cpu"].kernels])]
    given = pick.choice(list(draw(Sampler(seed))))
    if OPS[op.__name__].out.tensors in (("out",), ("codes", "scales")) and pick.random() < 0.3:
        given["out"] = op(**given, backend="reference")
    for _ in range(pick.choice([0, 1, 1, 1, 2, 3])):
        name, tensors = (
            pick.choice(list(given)),
            [x for x in given.values() if torch.is_tensor(x) and x.ndim],
        )
        if (
            tensors and pick.random() < 0.25
        ):  # one size in all tensors at once, which passes more checks
            old, new = pick.choice(pick.choice(tensors).shape), pick.choice([0, 1, 5, 33])
            for name, value in given.items():
                if torch.is_tensor(value) and old in value.shape:
                    given[name] = resized(value, value.shape.index(old), new)
        else:
            given[name] = damaged(given[name], pick)
    return op, given, pick


def outcome(seed, backend):
    op, given, pick = make(seed)
    torch.set_num_threads(pick.randint(1, 3))
    written = [x for name in WRITTEN for x in tree_leaves(given.get(name)) if torch.is_tensor(x)]
    before = [x.clone() for x in written]
    try:
        with forced_isa(pick.choice(USABLE_ISAS)):
            results = op(**given, backend=backend)
            if backend == "cpu":
                results = op(**given, backend=backend)  # this one replays the first's launch
    except npu_ops.ParametersInvalid as error:
        torch.testing.assert_close(written, before, rtol=0, atol=0, equal_nan=True)
        return op.__name__, str(error)
    return op.__name__, [x for x in tree_leaves(results) if torch.is_tensor(x)]


def run(seed):
    try:
        name, actual = outcome(seed, "cpu")
    except npu_ops.BackendUnavailable:
        return "outside the kernels' limits"
    _, expected = outcome(seed, "reference")
    if isinstance(actual, str) or isinstance(expected, str):
        assert actual == expected, f"{name}: {str(actual)[:200]} against {str(expected)[:200]}"
        return "refused"
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected], name
    if any(word in name for word in EXACT) and not name.startswith("write"):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda x: f"{name}: {x}"
        )
    return "computed"
