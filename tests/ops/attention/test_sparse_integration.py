"""Sparse attention, the cache writers and the prolog, under torch's own machinery."""

import pytest
import torch

import npu_ops

from support.inputs.attention import mla_request, packed, random_request, stored


def test_inputs_that_require_grad_are_accepted(backend_on_best_isa):
    given = stored([random_request(9, 1)])
    given["query"].requires_grad_()
    assert not npu_ops.sparse_attention(**given, scale=1).requires_grad
    cache = npu_ops.write_cache(torch.zeros(1, 1, 4, 32), [0], given["query"][0])
    assert cache.any()
    assert not cache.requires_grad


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.full
def test_a_compiled_step_reads_a_packed_cache_through_views_made_outside(compiler):
    given = stored([mla_request(9, 1, cache_dtype=torch.int8)], page_size=4)
    compiled = torch.compile(npu_ops.sparse_attention, fullgraph=True, backend=compiler)
    expected = npu_ops.sparse_attention(**given, scale=0.1)
    assert torch.equal(compiled(**packed(given, "flashmla"), scale=0.1), expected)


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.full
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
