"""One layer's decode step: what it launches, and that nothing in it is slow on a card."""

import pytest
import torch
import torchair

import npu_ops
from npu_ops import compat, testing

from support.reference_calls import reference_ops_on_npu

HEADS, PAGE, TOP_K = 8, 16, 24


class Layer:
    """A batch of one new token a request, on random caches."""

    def __init__(self, lens, cache, scale_dtype=torch.half, padded=False, device="npu"):
        torch.manual_seed(0)
        count, pages = len(lens), -(-max(lens) // PAGE) + 1

        def normal(*shape):
            return torch.randn(shape).bfloat16().to(device)

        slots = count * pages, PAGE, 1
        self.table = torch.randperm(count * pages).view(count, -1).int()
        self.lens, self.slots = (torch.empty(count, dtype=torch.int32, device=device) for _ in "ab")
        self.set_lengths(lens)
        self.paged = {"block_table": self.table.to(device), "key_lens": self.lens, "layout": "TND"}
        self.paged["query_lens"] = torch.ones_like(self.lens)
        self.ranges = torch.tensor([[3, 999]] * count).to(device) if padded else None
        self.index_key = torch.randint(-127, 127, (*slots, 128), dtype=torch.int8).to(device)
        self.index_scale = (torch.rand(slots) / 100).to(device, scale_dtype)
        shapes = (64, 128), (128,), (64,), (32,), (32,)
        self.projections = *(normal(count, *each) for each in shapes), normal(128), normal(128)
        self.query, self.row = normal(count, HEADS, 576), normal(count, 1, 576)
        self.kind, self.latents = cache, normal(*slots, 576)
        self.two = [each.contiguous() for each in self.latents.split([512, 64], -1)]
        rows = torch.zeros(*slots, 656, dtype=torch.int8, device=device)
        self.views = npu_ops.packed_views(rows, "ascend_mla")

    def set_lengths(self, lens):
        last = torch.tensor(lens) - 1
        self.lens.copy_(last + 1)
        self.slots.copy_(self.table[range(len(lens)), last // PAGE] * PAGE + last % PAGE)

    def prolog(self):
        caches = self.index_key, self.index_scale
        return npu_ops.indexer_prolog(*self.projections, *caches, self.slots)

    def select(self):
        query, scale, weights = self.prolog()
        given = {"query_scale": scale, "key_scale": self.index_scale, "key_ranges": self.ranges}
        return npu_ops.lightning_indexer(
            query, self.index_key, weights, **given, **self.paged, top_k=TOP_K
        )

    def attend(self, indices):
        if self.kind == "one":
            npu_ops.write_cache(self.latents, self.slots, self.row)
            given = self.query, self.latents, self.latents[..., :512], indices, 0.05
            return npu_ops.sparse_attention(*given, **self.paged)
        if self.kind == "two":
            (key, rope), scales = self.two, None
            npu_ops.write_cache(key, self.slots, self.row[..., :512])
        else:
            key, scales, rope = self.views
            npu_ops.write_quantised_cache(key, scales, self.slots, self.row[..., :512])
        npu_ops.write_cache(rope, self.slots, self.row[..., 512:])
        parts = {"query_rope": self.query[..., 512:], "key_rope": rope, "key_scale": scales}
        given = self.query[..., :512], key, key, indices, 0.05
        return npu_ops.sparse_attention(*given, **parts, **self.paged)

    def step(self):
        return self.attend(self.select())


def launches(work):
    work()  # the first call copies constants to the card
    with reference_ops_on_npu() as slow, compat.trace() as counts:
        work()
    assert not slow
    assert not counts.synchronisations + counts.ai_cpu_ops + counts.strided_copies, counts
    return counts.launches.total()


STEPS = {
    "two caches": {"cache": "two"},
    "one cache": {"cache": "one"},
    "656-byte rows": {"cache": "ascend_mla"},
    "padded, with float32 scales": {"cache": "two", "scale_dtype": torch.float32, "padded": True},
}
# docs/reference/ascend.md has these counts.
LAUNCHES = {"A2": [80, 91, 105, 117], "A3": [80, 91, 105, 117], "A5": [78, 91, 90, 114]}
ON_9_0 = {"A2": [101, 106, 114, 138], "A3": [101, 106, 114, 138], "A5": [78, 91, 124, 114]}
steps = pytest.mark.parametrize("options", STEPS.values(), ids=STEPS)
two_chips = pytest.mark.parametrize("card", ["A2", "A5"], indirect=True)


@pytest.fixture
def card(request):
    with compat.install(request.param, device=True):
        yield


@pytest.mark.parametrize("cann", ["9.0", "9.1", "9.2"])
def test_launches_do_not_grow_with_the_batch_or_the_context(chip, cann):
    with compat.install(chip, device=True, cann=cann):
        for lens in ([40, 5], [200, 9, 70, 1]):
            counts = [launches(Layer(lens, **options).step) for options in STEPS.values()]
            assert counts == (ON_9_0 if cann == "9.0" else LAUNCHES)[chip]


@steps
@two_chips
def test_the_step_gives_the_cpus_result(card, options):
    on_card, on_cpu = (Layer([70, 5], **options, device=x) for x in ("npu", "cpu"))
    indices = on_card.select()
    query, scale, weights = on_cpu.prolog()
    given = {"query_scale": scale, "key_scale": on_cpu.index_scale, "key_ranges": on_cpu.ranges}
    scores = npu_ops.lightning_indexer_scores(
        query, on_cpu.index_key, weights, **given, **on_cpu.paged
    )
    testing.assert_valid_selection(indices, scores, sorted=False, rtol=1e-2)
    actual, expected = on_card.attend(indices).cpu(), on_cpu.attend(indices.cpu())
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)


@steps
@two_chips
def test_a_captured_step_follows_new_lengths_and_slots(card, options):
    captured, eager, graph = (
        Layer([40, 5], **options),
        Layer([40, 5], **options),
        torch.npu.NPUGraph(),
    )
    for layer in (captured, eager):
        layer.step()
    with torch.npu.graph(graph):
        out = captured.step()
    for layer in (captured, eager):
        layer.set_lengths([41, 17])
    graph.replay()
    assert torch.equal(out, eager.step())


@steps
@two_chips
def test_wild_slots_lengths_and_pages_stay_inside_the_caches(card, options):
    layer = Layer([40, 5], **options)
    before = layer.index_key.clone()
    layer.slots.copy_(torch.tensor([-7, 2**31 - 1]))
    layer.lens.copy_(torch.tensor([2**31 - 1, -3]))
    layer.paged["block_table"][0, :2] = torch.tensor([-9, 2**30]).npu()
    out = layer.step().cpu()
    assert torch.equal(layer.index_key, before)
    assert out[0].isfinite().all()
    assert not out[1].any()


def test_each_paths_launches(chip):
    layer, on_a5 = Layer([40, 5], "ascend_mla"), chip == "A5"
    x, (codes, scales, rope), slots = layer.query[:, 0, :512].contiguous(), layer.views, layer.slots
    counts = {
        "prolog": launches(layer.prolog),
        "write": launches(lambda: npu_ops.write_cache(rope, slots, layer.row[..., 512:])),
        "quantised write": launches(
            lambda: npu_ops.write_quantised_cache(codes, scales, slots, x[:, None])
        ),
        "topk": launches(lambda: npu_ops.topk(x, 9, layer.lens)),
        "per token": launches(lambda: npu_ops.per_token_quant(x)) if on_a5 else 0,
    }
    assert list(counts.values()) == ([28, 4, 15, 26, 17] if on_a5 else [28, 11, 23, 26, 0]), counts


@pytest.mark.parametrize("option", ["interleaved", "rope_last", "use_ue8m0"])
def test_the_prologs_options_keep_it_within_30_launches(chip, option):
    layer = Layer([40, 5], "two", torch.float32)
    given = *layer.projections, layer.index_key, layer.index_scale, layer.slots.long()
    assert launches(lambda: npu_ops.indexer_prolog(*given, **{option: True})) <= 30


@pytest.mark.full
def test_the_step_compiles_with_torchair_when_it_runs_op_by_op():
    compiled, eager, config = (
        Layer([40, 5], "two"),
        Layer([40, 5], "two"),
        torchair.CompilerConfig(),
    )
    config.mode, config.debug.run_eagerly = "reduce-overhead", True
    backend = torchair.get_npu_backend(compiler_config=config)
    with reference_ops_on_npu() as slow:
        out = torch.compile(compiled.step, backend=backend, fullgraph=True)()
    assert not slow
    assert torch.equal(out, eager.step())
    assert torch.equal(compiled.index_key, eager.index_key)
