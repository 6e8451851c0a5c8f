"""What a program written against a release relies on: names, signatures, schemas and pickles.

A release may add to the files in tests/data. It may not drop or change what is there.
"""

import dataclasses
import importlib
import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import npu_ops

DATA = Path(__file__).parents[1] / "data"
PUBLIC = json.loads((DATA / "public_api.json").read_text())
PICKLED = DATA / "public_values_v1.pt"


def parameters_of(function):
    """As in a signature, without the annotations."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def described(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_exception = inspect.isclass(value) and issubclass(value, Exception)
        found[name] = parameters_of(value) if callable(value) and not is_exception else None
        for member in dir(value) if inspect.isclass(value) else ():
            owner = next(each for each in value.__mro__ if member in vars(each))
            if owner.__module__.startswith("npu_ops") and not member.startswith("_"):
                method = getattr(value, member)
                found[f"{name}.{member}"] = (
                    parameters_of(method) if inspect.isroutine(method) else None
                )
    return found


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_and_their_parameters(module):
    assert described(importlib.import_module(module)) == PUBLIC[module]


def registered_schemas():
    names = (x for x in torch._C._dispatch_get_all_op_names() if x.startswith("npu_ops::"))
    return sorted(str(torch._C._get_schema(name, "")) for name in names)


def test_the_schemas_of_the_registered_ops():
    assert registered_schemas() == (DATA / "schemas.txt").read_text().splitlines()


def public_values():
    pattern, one = npu_ops.BlockSparse(16, False, 2, 4, num_heads=3), torch.ones(1)
    return [
        pattern,
        npu_ops.MaskConfig("block_sparse", max_kv_len=9, block_sparse=pattern, dtype=torch.half),
        npu_ops.RotaryConfig(8, scaling="yarn", factor=4, max_positions=64),
        npu_ops.AttentionScales(one, one * 2, 0.125),
        npu_ops.LightningIndexerConfigs(s1_tile=4),
        npu_ops.DecoderInfo(q_offsets=torch.tensor([0, 3])),
        npu_ops.PackedViews(one, one * 3, None),
        npu_ops.CacheUsage(1, 2, 3),
        npu_ops.ParametersInvalid("a"),
        npu_ops.BackendUnavailable("b"),
        npu_ops.CacheFull("c"),
        npu_ops.CacheFileError("d"),
    ]


def test_every_public_value_class_has_a_pickle():
    classes = filter(inspect.isclass, (getattr(npu_ops, name) for name in npu_ops.__all__))
    plain = {x for x in classes if dataclasses.is_dataclass(x) or issubclass(x, tuple | Exception)}
    assert plain == set(map(type, public_values()))


def test_released_pickles_load_and_work():
    loaded = torch.load(PICKLED, weights_only=False)
    assert list(map(type, loaded)) == list(map(type, public_values()))
    assert repr(loaded) == repr(public_values())
    infos = [
        npu_ops.build_decoder_info([2], [5], mask=mask, rotary=rotary, attention_scales=scales)
        for _, mask, rotary, scales, *_ in (loaded, public_values())
    ]
    assert repr(infos[0]) == repr(infos[1])


def test_pickles_name_the_released_modules_and_load_before_any_import():
    """torch.serialization.safe_globals matches a class by the name of its module."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(PICKLED)
    assert {f"{type(x).__module__}.{type(x).__name__}" for x in public_values()} <= set(named)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    value = npu_ops.DecoderInfo()
    done = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(value), capture_output=True
    )
    assert done.stdout.decode().strip() == repr(value), done.stderr
