"""What every emulated operator promises: its schema, its fake, and errors before any write."""

import copy
import inspect

import pytest
import torch
from operator_calls import call, chip_for, sample
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_ops import ParametersInvalid, compat
from npu_ops.compat.device.operators import OPERATORS, Operator
from npu_ops.compat.device.operators.samples import samples_of
from npu_ops.formats.fp8 import as_indexable

SAMPLED = sorted(
    OPERATORS.keys()
    - {
        "npu::npu_moe_distribute_dispatch_v2",
        "npu::npu_moe_distribute_combine_v2",
        "_C_ascend::dispatch_ffn_combine",
        "_C_ascend::dispatch_gmm_combine_decode",
    }
)
# Like the vendor's, these return their arguments although their schemas do not say so.
ALIASING = "npu::npu_kv_rmsnorm_rope_cache", "_C_ascend::mla_preprocess"


def tensors(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x)]


@pytest.mark.parametrize("name", OPERATORS)
def test_defaults_are_read_as_torch_reads_them(name):
    operator, arguments = OPERATORS[name], torch._C.parse_schema(OPERATORS[name].schema).arguments
    echo = Operator(*operator[:3], lambda **given: given, *operator[4:])
    assert echo() == {x.name: x.default_value for x in arguments if x.has_default_value()}
    assert echo(*range(len(arguments))) == {x.name: i for i, x in enumerate(arguments)}
    named = inspect.signature(operator.function).parameters.values()
    needed = {x.name for x in named if x.default is x.empty and x.kind is not x.VAR_KEYWORD}
    assert needed <= {x.name for x in arguments}


@pytest.mark.parametrize("name", SAMPLED)
def test_results_are_fresh_and_match_the_fake_kernels(name):
    operator, schema = OPERATORS[name], torch._C.parse_schema(OPERATORS[name].schema)
    assert samples_of(name)
    for each in samples_of(name):
        results = tensors(call(name, each.arguments, chip=chip_for(name, each)))
        if name not in ALIASING and not any(x.alias_info for x in schema.returns):
            everything = [*results, *{id(x): x for x in tensors(each.arguments)}.values()]
            memory = [x.untyped_storage().data_ptr() for x in everything if x.numel()]
            assert all(memory.count(x.untyped_storage().data_ptr()) <= 1 for x in results)
        assert all(x.is_contiguous() for x in results)
        if operator.fake is not None:
            with FakeTensorMode() as mode, compat.install(chip_for(name, each)):
                fakes = operator.fake(
                    **tree_map_only(torch.Tensor, mode.from_tensor, each.arguments)
                )
            assert [(x.shape, x.dtype) for x in tensors(fakes)] == [
                (x.shape, x.dtype) for x in results
            ]


# A card does not read these in the sampled mode either.
UNREAD = {"gamma0", "beta0", "ctkv_scale", "q_nope_scale", "kv_cache", "kv_cache_rope"}


@pytest.mark.parametrize("name", [x for x in SAMPLED if x != "npu::npu_prefetch"])
def test_a_tensor_of_the_wrong_dtype_is_refused_before_any_write(name):
    given = sample(name)
    before = copy.deepcopy(tensors(given))
    for argument, value in given.items():
        if tensors(value) and not ("mla_preprocess" in name and argument in UNREAD):
            wrong = tree_map_only(torch.Tensor, lambda x: x.to(torch.complex64), value)
            with pytest.raises(ParametersInvalid, match=r"expected .* got"):
                call(name, given | {argument: wrong})
    pairs = zip(before, tensors(given), strict=True)
    assert all(torch.equal(*map(as_indexable, pair)) for pair in pairs)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "label", "changes", "message"),
    [
        ("npu::npu_rms_norm", None, {"gamma": torch.ones(3)}, r"gamma: expected shape \[256\]"),
        ("npu::npu_swiglu", None, {"input": torch.ones(2, 3)}, "a multiple of 2, got 3"),
        ("npu::npu_rotary_mul", None, {"r1": torch.ones(4, 1, 1, 64)}, "r1: .* broadcasts"),
        (
            "npu::npu_moe_gating_top_k",
            None,
            {"renorm": 1, "norm_type": 0},
            "renorm: expected 0, got",
        ),
        ("npu::npu_moe_gating_top_k", None, {"k": 97}, "k: expected 1 to 96"),
        ("npu::npu_top_k_top_p", None, {"k": ints(1, 0, 1, 1)}, r"k\[1\]: expected 1 to"),
        ("npu::npu_quant_matmul", None, {"output_dtype": 6}, "output_dtype: .* got float32"),
        ("npu::npu_mla_prolog_v3", None, {"kv_cache_quant_mode": 3}, "kv_cache_quant_mode: exp"),
        ("npu::npu_mla_prolog_v3", None, {"token_x": torch.ones(4, 512).bfloat16()}, "channels"),
        ("npu::npu_prefetch", None, {"max_size": 0}, "max_size"),
        ("_C_ascend::mla_preprocess", None, {"quant_mode": None}, "quant_mode: expected per_t"),
        ("_C_ascend::moe_gating_top_k", None, {"chip": "A5"}, "chip: expected A2 or A3, got A5"),
        (
            "_C_ascend::batch_matmul_transpose",
            None,
            {"tensor_a": torch.ones(4, 5, 512).bfloat16().transpose(0, 1)},
            "tensor_a: expected a contiguous tensor",
        ),
        (
            "npu::npu_grouped_matmul",
            "bfloat16",
            {"group_list": torch.tensor([3, 0, 4, 2])},
            r"group_list\[1\]: expected ends that never fall",
        ),
        (
            "npu::npu_grouped_matmul",
            "dynamic",
            {"group_list": torch.tensor([3, 3, 7, 9])},
            "at most 9 rows in all, got 22",
        ),
        (
            "npu::npu_kv_rmsnorm_rope_cache",
            "PA",
            {"index": torch.arange(25, 65)},
            r"index\[39\]: expected -1 to 63, got 64",
        ),
        (
            "npu::npu_moe_token_unpermute",
            None,
            {"sorted_indices": torch.arange(-1, 17).int()},
            r"sorted_indices\[0\]: expected 0 to",
        ),
    ],
)
def test_limits(name, label, changes, message):
    with pytest.raises(ParametersInvalid, match=message):
        call(name, sample(name, label), **changes)


@pytest.mark.parametrize(
    ("name", "changes", "mode"),
    [
        ("npu::npu_grouped_matmul", {"act_type": 1}, "act_type=1"),
        ("npu::npu_grouped_matmul", {"offset": [torch.ones(2)]}, "offset"),
        ("npu::npu_grouped_matmul", {"group_type": 2}, "group_type=2"),
        ("npu::npu_quant_matmul", {"x2": torch.ones(1280, 8).int()}, "x2 of packed int4"),
        ("npu::npu_kv_rmsnorm_rope_cache", {"v": torch.ones(2)}, "v"),
        ("npu::npu_mla_prolog_v3", {"chip": "A5", "weight_quant_mode": 3}, "weight_quant_mode=3"),
    ],
)
def test_a_mode_that_is_not_emulated_is_named(name, changes, mode):
    with pytest.raises(NotImplementedError, match=f"^{mode} is not emulated"):
        call(name, sample(name), **changes)
