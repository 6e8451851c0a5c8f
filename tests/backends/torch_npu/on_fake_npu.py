"""Runs our ops on fake `npu` tensors, over the wheel's schemas and meta functions.

It renames a torch device for good, so it has a process of its own. It prints, for each chip and
call, what served it. A fake tensor has no values, so a host synchronisation would raise.
"""

import json
import os
import sys
import tempfile
import warnings
from types import SimpleNamespace

import torch
import vendor_wheel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import npu_ops
from npu_ops import dispatch, testing
from npu_ops._core import op as registration
from npu_ops.backends.pypto import launch, runtime
from npu_ops.backends.torch_npu import vendor

from support.inputs.attention import mla_request, stored

OPERATORS = [
    "npu_lightning_indexer",
    "npu_quant_lightning_indexer",
    "npu_dynamic_block_quant",
    "npu_dynamic_quant",
    "npu_sparse_flash_attention",
    "npu_kv_quant_sparse_flash_attention",
    "npu_scatter_nd_update_",
]
FP8 = torch.float8_e4m3fn
MODE = FakeTensorMode()
MODE.cache_enabled = False


def calls():
    def indexer(*, change=(), **shape):
        inputs = testing.indexer_inputs([300, 7], [2, 1], **shape)
        return npu_ops.lightning_indexer, inputs | dict(change)

    for layout in ("BSND", "BNSD", "TND"):
        for page_size in (None, 128):
            for name, dtype in {"int8": torch.int8, "bf16": torch.bfloat16, "fp8": FP8}.items():
                yield (
                    f"{name} {layout} {page_size}",
                    *indexer(layout=layout, page_size=page_size, dtype=dtype),
                )
    yield "unsorted, unmasked", *indexer(change={"sorted": False, "causal": False})
    yield "128 heads", *indexer(heads=128, layout="TND", change={"sorted": False})
    yield "with scores", *indexer(change={"return_scores": True})

    op = npu_ops.lightning_indexer_decode
    yield "decode", op, testing.decode_inputs(testing.indexer_inputs([300, 7], 3, layout="TND"))
    narrow = testing.decode_inputs(testing.indexer_inputs([300], layout="TND", head_dim=64))
    yield "decode, 64 channels", op, narrow
    yield "the same, int64", op, narrow | {"act_seq_key": narrow["act_seq_key"].long()}

    x, op = torch.ones(2, 3, 130, 200).bfloat16(), npu_ops.npu_dynamic_block_quant
    yield "blocks", op, {"x": x[0], "min_scale": 2.0}
    yield "e5m2 blocks", op, {"x": x[0, 0], "dst_type": 291, "row_block_size": 64}
    yield (
        "hifloat8 blocks",
        op,
        {"x": x[0], "dst_type": 290, "round_mode": "round", "dst_type_max": 15},
    )
    op = npu_ops.fa_block_quant_preprocess
    yield "flash", op, {"input_tensor": x}
    yield "int8 flash", op, {"input_tensor": x, "dst_type": torch.int8}
    op, ends = npu_ops.npu_dynamic_quant, torch.tensor([1, 5, 780])
    yield "rows", op, {"input": x}
    yield "grouped rows", op, {"input": x, "smooth_scales": x[0, 0, :3], "group_index": ends}
    yield "fp8 tensor", op, {"input": x, "dst_type": FP8, "quant_mode": "pertensor"}

    for layout in ("BSND", "BNSD", "TND"):
        for page_size in (None, 128):
            given = stored([mla_request(200, 2), mla_request(7, 1)], layout, page_size)
            yield f"attention {layout} {page_size}", attend, given | {"return_lse": not page_size}
    rows = stored([mla_request(200, 2, cache_dtype=torch.int8)], "TND", 128)
    for name in ("key", "value", "key_rope", "key_scale"):
        del rows[name]
    for code in (torch.int8, FP8):
        yield f"attention, {code}", attend, rows | {"cache": torch.zeros(2, 128, 1, 656).to(code)}
    given = {"cache": torch.zeros(2, 4, 1, 8), "slots": ends[:2], "rows": torch.ones(2, 1, 8)}
    yield "write", npu_ops.write_cache, given


def attend(cache=None, **given):
    if cache is not None:
        given["key"], given["key_scale"], given["key_rope"] = npu_ops.packed_views(
            cache, "ascend_mla"
        )
    return npu_ops.sparse_attention(**given | {"value": given["key"]}, scale=0.1)


def served_by(op, arguments):
    served = []

    def vendor_call(name, *given, **options):
        served.append(name)
        return real_call(name, *given, **options)

    def pypto_launch(job):
        assert all(
            x.is_contiguous() and x.device.type == "npu" for x in (*job.inputs, *job.outputs)
        )
        served.append(f"pypto {job.entry}")

    def kinds(results):
        return [(x.shape, x.dtype) for x in (results if isinstance(results, tuple) else [results])]

    def faked(x):
        return torch.empty(x.shape, dtype=x.dtype, device="npu:0") if torch.is_tensor(x) else x

    vendor.call, launch.run = vendor_call, pypto_launch
    registration.skip_kernel = registration.run_kernel
    dispatch._warned.clear()
    expected = kinds(op(**arguments, backend="reference"))
    with MODE, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert kinds(op(**{name: faked(x) for name, x in arguments.items()})) == expected
    [result] = served or [str(each.message) for each in caught] or ["aten ops alone"]
    return result


if __name__ == "__main__":
    _setup_privateuseone_for_python_backend("npu")
    libraries, real_call = vendor_wheel.define(OPERATORS), vendor.call
    cann = tempfile.TemporaryDirectory()
    os.makedirs(os.path.join(cann.name, "include", "pto"))
    os.environ["ASCEND_HOME_PATH"] = cann.name
    runtime.version = lambda: "0.2.1"  # the one that this CANN brings
    report = {}
    for chip, version in {"A2": 223, "A3": 253, "A5": 260}.items():
        npu = SimpleNamespace(is_available=lambda: True, get_soc_version=lambda v=version: v)
        npu.utils = SimpleNamespace(get_cann_version=lambda: "9.2.0")
        operators = {name: getattr(torch.ops.npu, name) for name in OPERATORS}
        sys.modules["torch_npu"] = SimpleNamespace(npu=npu, **operators)
        report[chip] = {name: served_by(op, arguments) for name, op, arguments in calls()}
        report[chip]["described"] = npu_ops.describe_backend("lightning_indexer", "npu")
    del os.environ["ASCEND_HOME_PATH"]
    npu.get_soc_version = lambda: 223
    report["no CANN path"] = served_by(
        *next(call[1:] for call in calls() if call[0] == "int8 flash")
    )
    print(json.dumps(report))
