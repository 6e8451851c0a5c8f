"""Sparse attention, the cache writers and the prolog, under torch's own machinery."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import npu_ops

from support.inputs.attention import mla_request, packed, random_request, stored
from support.inputs.indexer import prolog_inputs


def calls():
    torch.manual_seed(0)
    attention = stored([mla_request(20, 2, cache_dtype=torch.int8)], page_size=4)
    attention |= {"scale": 0.1, "value_scale": attention["key_scale"]}
    rows = {"slots": torch.tensor([4, -1, 0]), "rows": torch.randn(3, 8)}
    return {
        "attention": (npu_ops.sparse_attention, attention | {"return_lse": True}),
        "attention into": (
            npu_ops.sparse_attention,
            attention | {"out": torch.zeros_like(attention["query"]), "return_lse": True},
        ),
        "slots": (
            npu_ops.positions_to_slots,
            {name: attention[name] for name in ("indices", "block_table")} | {"page_size": 4},
        ),
        "write": (npu_ops.write_cache, rows | {"cache": torch.zeros(2, 3, 8)}),
        "quantised write": (
            npu_ops.write_quantised_cache,
            rows | {"cache": torch.zeros(2, 3, 8).char(), "scale_cache": torch.zeros(2, 3)},
        ),
        "prolog": (npu_ops.indexer_prolog, prolog_inputs()),
    }


each_call = pytest.mark.parametrize("name", list(calls()))


def outcome(name, wrap=lambda op: op):
    op, given = calls()[name]
    return wrap(op)(**given), [x for x in given.values() if torch.is_tensor(x)]


@each_call
def test_opcheck(name):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace == "npu_ops":
                seen.append((op, arguments))
            return op(*arguments, **options or {})

    op, given = calls()[name]
    with Recorder():
        op(**given)
    [(registered, arguments)] = seen
    assert set(torch.library.opcheck(registered, arguments).values()) == {"SUCCESS"}


@each_call
@pytest.mark.parametrize(
    "wrap",
    [lambda op: torch.compile(op, fullgraph=True, backend="aot_eager"), torch.inference_mode()],
    ids=["compiled", "inference_mode"],
)
def test_results_and_writes_are_those_of_eager_mode(name, wrap):
    torch.testing.assert_close(outcome(name, wrap), outcome(name), rtol=0, atol=0, equal_nan=True)


@each_call
def test_the_reference_reads_no_value_on_a_device(name):
    op, given = calls()[name]
    on_meta = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in given.items()}
    kinds = [
        torch.utils._pytree.tree_map(lambda x: (x.shape, x.dtype), op(**each))
        for each in (given, on_meta)
    ]
    assert kinds[0] == kinds[1]


def test_inputs_that_require_grad_are_accepted(path):
    given = stored([random_request(9, 1)])
    given["query"].requires_grad_()
    assert not npu_ops.sparse_attention(**given, scale=1).requires_grad
    cache = npu_ops.write_cache(torch.zeros(1, 1, 4, 32), [0], given["query"][0])
    assert cache.any()
    assert not cache.requires_grad


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_step_reads_a_packed_cache_through_views_made_outside(compiler):
    given = stored([mla_request(9, 1, cache_dtype=torch.int8)], page_size=4)
    compiled = torch.compile(npu_ops.sparse_attention, fullgraph=True, backend=compiler)
    expected = npu_ops.sparse_attention(**given, scale=0.1)
    assert torch.equal(compiled(**packed(given, "flashmla"), scale=0.1), expected)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_views_made_in_a_graph_never_misplace_a_write(fullgraph):
    def write(cache):
        npu_ops.write_cache(npu_ops.packed_views(cache, "flashmla").rope, [1], rope)

    rope, cache = torch.ones(1, 1, 64).bfloat16(), torch.zeros(2, 4, 1, 656).byte()
    torch.compiler.reset()
    if fullgraph:
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(write, fullgraph=True)(cache[1:])
    else:
        torch.compile(write)(cache[1:])
        write(expected := torch.zeros(1, 4, 1, 656).byte())
        assert torch.equal(cache, torch.cat([expected * 0, expected]))
