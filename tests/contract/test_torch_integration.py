"""The indexer under torch's compilers and modes, and repeated calls under its tools."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import npu_ops
from npu_ops import testing
from npu_ops._core import op as registration

OPS = torch.ops.npu_ops


def inputs(key_lens=(40, 9), **options):
    return testing.indexer_inputs(key_lens, 2, heads=4, head_dim=16, page_size=8, **options)


def decode_inputs(key_lens=(40, 9)):
    return testing.decode_inputs(inputs(key_lens, layout="TND"))


def every_op(given, decoding, outs):
    indices, kept = npu_ops.lightning_indexer(**given, top_k=6, return_scores=True)
    scores = npu_ops.lightning_indexer_scores(**given)
    return (
        indices + 1,
        kept,
        npu_ops.topk(scores * 2, 6),
        npu_ops.topk(scores[:, 0, 0], 6, [3, 7]),
        npu_ops.lightning_indexer_decode(**decoding, configs=npu_ops.LightningIndexerConfigs()),
        npu_ops.lightning_indexer(**given, top_k=6, out=outs[0]) + 1,
        npu_ops.lightning_indexer_scores(**given, out=outs[1]),
        npu_ops.lightning_indexer_decode(**decoding, topk_res=outs[2], selected_count=6),
    )


def run_every_op(function, keys):
    outs = torch.zeros(2, 2, 1, 6).int(), torch.zeros(2, 2, 1, keys), torch.zeros(4, 1, 6).int()
    return function(inputs((keys, 9)), decode_inputs((keys, 9)), outs), outs


@pytest.mark.parametrize(("compiler", "dynamic"), [("inductor", False), ("aot_eager", True)])
@pytest.mark.full
def test_compiles_to_one_graph(compiler, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(every_op, fullgraph=True, backend=compiler, dynamic=dynamic)
    torch.testing.assert_close(run_every_op(compiled, 40), run_every_op(every_op, 40))
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(run_every_op(compiled, 88), run_every_op(every_op, 88))


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_modes_change_nothing(backend, mode):
    expected = run_every_op(every_op, 40)
    with mode():
        actual = run_every_op(every_op, 40)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_inputs_that_require_grad(backend):
    given = inputs(dtype=torch.float32)
    expected = npu_ops.lightning_indexer_scores(**given)
    given["query"].requires_grad_()
    given["weights"] = torch.nn.Parameter(given["weights"])
    for _ in range(2):
        scores = npu_ops.lightning_indexer_scores(**given)
        assert not scores.requires_grad
        assert torch.equal(scores, expected)
    assert npu_ops.topk(expected.requires_grad_(), 3).shape == (2, 2, 1, 3)


def test_meta_tensors_give_shapes_and_are_checked():
    given = inputs(device="meta")
    assert npu_ops.lightning_indexer(**given).shape == (2, 2, 1, 2048)
    with pytest.raises(npu_ops.ParametersInvalid, match="weights"):
        npu_ops.lightning_indexer(**given | {"weights": given["weights"][:1]})


def test_on_a_device_values_are_read_only_when_checks_are_on(monkeypatch):
    monkeypatch.setattr(registration, "skip_kernel", registration.run_kernel)
    given = inputs(device="meta")
    calls = (
        lambda: npu_ops.lightning_indexer(**given),
        lambda: npu_ops.topk(given["weights"][:, 0], 1, given["key_lens"]),
    )
    for call in calls:
        monkeypatch.setenv("NPU_OPS_CHECK", "0")
        assert call().is_meta
        monkeypatch.setenv("NPU_OPS_CHECK", "1")
        with pytest.raises(RuntimeError, match="meta tensor"):
            call()


class TestRepeatedCallsStayVisible:
    """A repeated call may skip torch's dispatcher, but not while something watches it."""

    scores = torch.arange(9.0)

    @pytest.fixture(autouse=True)
    def first_call(self):
        npu_ops.topk(self.scores, 3)

    def test_to_the_profiler(self):
        with torch.profiler.profile() as profile:
            npu_ops.topk(self.scores, 3)
        assert "npu_ops::topk" in [event.name for event in profile.events()]

    @pytest.mark.parametrize("base", [TorchDispatchMode, torch.overrides.TorchFunctionMode])
    def test_to_modes(self, base):
        seen = []

        def note(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

        hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
        with type("Watcher", (base,), {hook: note})():
            npu_ops.topk(self.scores, 3)
        assert OPS.topk.default in seen

    def test_to_subclasses(self):
        class Marked(torch.Tensor):
            pass

        assert type(npu_ops.topk(self.scores.as_subclass(Marked), 3)) is Marked

    def test_to_export(self):
        class Best(torch.nn.Module):
            def forward(self, scores):
                return npu_ops.topk(scores, 3)

        exported = torch.export.export(Best(), (self.scores,)).module()
        assert exported(-self.scores).tolist() == [0, 1, 2]

    def test_to_vmap(self):
        rows = torch.stack([self.scores, -self.scores])
        assert torch.vmap(lambda row: npu_ops.topk(row, 3))(rows).tolist() == [[8, 7, 6], [0, 1, 2]]
