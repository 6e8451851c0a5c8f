"""`npu` tensors reach our PyPTO kernels through the dispatcher, or pass them by as they should."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, compat, dispatch, testing
from npu_ops.backends.pypto import launch, runtime, simulator

from support.inputs.indexer import assert_selects_as_oracle, prolog_inputs, random_requests, stored
from support.inputs.pypto import assert_prolog, filled_caches

pytestmark = [pytest.mark.ascend, pytest.mark.filterwarnings("error:npu_ops")]


def moved(given, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}


def interpreted(counts):
    return sum(n for site, n in counts.launches.items() if "interpreted_kernel" in site.op)


def indexer_call(**options):
    """The vendor's indexer takes neither float32 scales nor ranges."""
    requests = random_requests([1500, 70], [1, 1], 16, 32)
    for request in requests:
        request.ranges = torch.tensor([[30, 1400]])
    return requests, moved(stored(requests, "TND", 1024), "npu") | {"top_k": 16} | options


def run_prolog(**options):
    given = prolog_inputs(2)
    before, on_card = filled_caches(given), moved(given, "npu")
    results = npu_ops.indexer_prolog(**on_card, **options)
    return moved(on_card, "cpu"), before, [x.cpu() for x in results]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("NPU_OPS_INTERPRET", raising=False)
    monkeypatch.setattr(launch, "_failures", {})
    monkeypatch.setattr(launch, "_launched", set())
    monkeypatch.setattr(dispatch, "_warned", set())
    torch.manual_seed(0)
    with compat.install("A2", device=True):
        yield


@pytest.fixture
def allowed(monkeypatch):
    monkeypatch.setenv("NPU_OPS_INTERPRET", "1")


@pytest.fixture
def entries(monkeypatch):
    """Lists the kernels that are launched, and does not run them."""
    names = []
    monkeypatch.setattr(simulator, "interpret", lambda job: names.append(job.entry))
    return names


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Takes the path of a real card, as far as a module of entry points that the test fills in."""
    module = SimpleNamespace()
    (tmp_path / "include/pto").mkdir(parents=True)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
    monkeypatch.setattr(runtime, "is_virtual", lambda: False)
    monkeypatch.setattr(simulator, "ENTRIES", "entries_on_a_card")
    monkeypatch.setitem(sys.modules, "entries_on_a_card", module)
    with compat.install("A2", device=True, cann="9.0"):
        yield module


@pytest.mark.usefixtures("allowed")
def test_the_prolog_is_one_launch_and_replays_with_new_slots():
    given = prolog_inputs(3, 64, dtype=torch.bfloat16)
    before, on_card = filled_caches(given), moved(given, "npu")
    for name in ("cos", "sin"):  # as halves of transformers' tables
        on_card[name] = on_card[name].repeat(1, 2)[:, :32]
    results = npu_ops.indexer_prolog(**on_card)
    assert_prolog(moved(on_card, "cpu"), before, [x.cpu() for x in results])

    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        results = npu_ops.indexer_prolog(**on_card)
    before = filled_caches(on_card)
    on_card["slots"].copy_(torch.tensor([7, -1, 2]))
    on_card["key"].neg_()
    with compat.trace() as counts:
        graph.replay()
    assert (counts.launches.total(), counts.synchronisations.total()) == (1, 0)
    assert_prolog(moved(on_card, "cpu"), [x.cpu() for x in before], [x.cpu() for x in results])


@pytest.mark.usefixtures("allowed")
def test_the_indexer_replays_with_new_lengths_and_ranges():
    requests, given = indexer_call(return_scores=True)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        indices, scores = npu_ops.lightning_indexer(**given)
    first, second = requests
    first.key, first.key_scale = first.key[:1100], first.key_scale[:1100]
    second.ranges[:] = torch.tensor([60, 65])
    given["key_lens"][0], given["key_ranges"][1] = 1100, second.ranges[0]
    graph.replay()
    assert_selects_as_oracle(indices.cpu(), requests, "TND", rtol=2e-3)
    expected = npu_ops.lightning_indexer(**moved(given, "cpu"), backend="reference")[1]
    testing.assert_scores_close(scores, expected, rtol=2e-3)
    assert not torch.allclose(scores.cpu(), expected, rtol=1e-6)  # ours rounds to float16


@pytest.mark.usefixtures("allowed")
@pytest.mark.parametrize("size", [2, 40])
def test_launches(entries, size):
    prolog = moved(prolog_inputs(size, 64, dtype=torch.bfloat16), "npu")
    prolog["cos"] = prolog["cos"].repeat(1, 2)[:, :32]
    requests = random_requests([50 * size] * size, [1] * size, 64, 128)
    indexer = moved(stored(requests, "TND", 128), "npu")
    ranges = torch.tensor([[3, 99]] * size).int().npu()
    calls = [
        lambda: npu_ops.indexer_prolog(**prolog),
        lambda: npu_ops.lightning_indexer(**indexer),
        lambda: npu_ops.lightning_indexer(**indexer, key_ranges=ranges, return_scores=True),
    ]
    totals = []
    for call in calls:
        call()
        with compat.trace() as counts:
            call()
        assert interpreted(counts) == 1
        assert not counts.synchronisations + counts.ai_cpu_ops + counts.strided_copies, counts
        totals.append(counts.launches.total())
    assert entries[::2] == ["prolog_to_codes", "indexer_ragged", "indexer_scored"]
    assert totals == [1, 14, 16]


def test_the_interpreter_runs_only_if_it_is_forced_or_allowed(entries):
    assert_prolog(*run_prolog())
    npu_ops.lightning_indexer(**indexer_call()[1])
    assert entries == []
    assert "NPU_OPS_INTERPRET=1" in npu_ops.describe_backend("indexer_prolog", "npu")
    run_prolog(backend="pypto")
    assert entries == ["prolog_to_codes"]


@pytest.mark.usefixtures("allowed")
def test_the_vendors_indexer_comes_first_and_no_cache_is_copied_for_ours(entries):
    npu_ops.lightning_indexer(**moved(testing.indexer_inputs([200], layout="TND"), "npu"))
    requests, given = indexer_call()
    given["key"] = given["key"].repeat(1, 1, 1, 2)[..., :32]
    assert_selects_as_oracle(npu_ops.lightning_indexer(**given).cpu(), requests, "TND")
    assert entries == []
    npu_ops.lightning_indexer(**given, backend="pypto")
    assert entries == ["indexer_ragged"]


@pytest.mark.usefixtures("allowed")
def test_each_chip(chip, entries):
    run_prolog()
    assert entries == ["prolog_to_codes"] * (chip != "A5")
    if chip == "A5":
        with pytest.raises(BackendUnavailable, match="its kernels are for A2 and A3"):
            run_prolog(backend="pypto")


@pytest.mark.usefixtures("allowed")
def test_a_tiling_that_the_compiler_refuses_falls_back_with_one_warning():
    shape = {"heads": 16, "head_dim": 32, "page_size": 1024}
    given = testing.decode_inputs(testing.indexer_inputs([9], layout="TND", **shape))
    expected, configs = npu_ops.lightning_indexer_decode(**given), {"topk_tile": 16384}
    given = moved(given, "npu") | {"configs": npu_ops.LightningIndexerConfigs(**configs)}
    with pytest.warns(UserWarning, match="falls back to torch_npu .pypto: .*MEM_UB") as caught:
        results = [npu_ops.lightning_indexer_decode(**given).cpu() for _ in range(2)]
    assert len(caught) == 1
    assert all(torch.equal(each, expected) for each in results)


@pytest.mark.parametrize(
    ("pypto", "cann", "environment", "reason"),
    [
        ("0.2.0", "9.0", {}, None),
        ("0.2.1", "9.1", {}, None),
        ("0.2.1", "9.2", {}, None),
        ("0.2.0", "9.1", {}, "pypto 0.2.0 pairs with CANN 9.0, not 9.1"),
        ("0.2.1", "9.0", {}, "pairs with CANN 9.1 or 9.2, not 9.0"),
        ("0.1.3", "9.0", {}, "it needs pypto 0.2.0 or 0.2.1, not 0.1.3"),
        ("0.2.0", "9.0", {"ASCEND_HOME_PATH": ""}, "ASCEND_HOME_PATH is not set"),
        ("0.2.0", "9.0", {"ASCEND_HOME_PATH": "none"}, "headers are not in none/include/pto"),
        ("0.2.0", "9.0", {"PTO_TILE_LIB_CODE_PATH": "own"}, "headers are not in own/include/pto"),
    ],
)
def test_what_a_card_needs(card, monkeypatch, pypto, cann, environment, reason):
    calls = []
    card.prolog_to_codes = lambda *arguments: calls.append(arguments)
    monkeypatch.setattr(runtime, "version", lambda: pypto)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with compat.install("A2", device=True, cann=cann):
        results = run_prolog()
        assert len(calls) == (reason is None)
        if reason is not None:
            assert_prolog(*results)
            with pytest.raises(BackendUnavailable, match=reason):
                run_prolog(backend="pypto")


@pytest.mark.parametrize("fault", ["import", "compile"])
def test_a_kernel_that_a_card_cannot_build_is_tried_once(card, monkeypatch, fault):
    def refusing(*arguments):
        calls.append(arguments)
        raise RuntimeError("Run pass failed.\nframe #0")

    calls, card.prolog_to_codes = [], refusing
    if fault == "import":
        monkeypatch.setitem(sys.modules, simulator.ENTRIES, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_prolog(*run_prolog())
    [warning] = caught
    cause = "does not import" if fault == "import" else "refused prolog_to_codes: Run pass failed.)"
    assert "indexer_prolog falls back to torch_npu" in str(warning.message)
    assert cause in str(warning.message)
    assert len(calls) == (fault == "compile")


def test_a_cards_other_errors_are_not_hidden(card):
    def entry(*arguments):
        if message := next(messages):
            raise RuntimeError(message)

    messages, card.prolog_to_codes = iter(["NPU out of memory", None, "aicore error"]), entry
    with pytest.raises(RuntimeError, match=r"^NPU out of memory"):
        run_prolog()
    run_prolog()
    with pytest.raises(RuntimeError, match=r"^aicore error"):
        run_prolog()
