import threading

import pytest
import torch
import torch_npu


def capture(step):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        result = step()
    assert not torch.npu.is_current_stream_capturing()
    return graph, result


def test_a_capture_runs_nothing_and_a_replay_runs_everything():
    x, counter = torch.arange(3.0).npu(), torch.zeros(1).npu()
    graph, result = capture(lambda: (x * counter.add_(1)).flip(0)[1:].add_(1))
    assert counter.item() == 0
    assert result.isnan().all()
    for step in (1, 2, 3):
        x += 1
        graph.replay()
        assert counter.item() == step
        assert result.tolist() == [(step + 1) * step + 1, step * step + 1]


def test_python_values_and_rebound_names_are_frozen_as_on_a_card():
    x, scale, number = torch.ones(2).npu(), [2], torch.tensor(3.0)
    graph, result = capture(lambda: x * scale[0] * number)
    x, scale[0] = x + 1, 5
    number.fill_(7)
    graph.replay()
    assert result.tolist() == [6, 6]


def test_a_later_change_of_shape_does_not_reach_the_graph():
    x = torch.arange(4.0).view(2, 2).npu()
    graph, result = capture(lambda: x + 0)
    x.t_()
    result.unsqueeze_(0)
    graph.replay()
    assert result.tolist() == [[[0, 1], [2, 3]]]


def test_outputs_that_are_given_and_copies_through_pinned_memory():
    source, target = torch.ones(3).pin_memory(), torch.zeros(6).pin_memory()
    out = torch.empty(0, device="npu")

    def step():
        x = source.to("npu", non_blocking=True)
        target.copy_(torch.cat([x, x], out=out), non_blocking=True)

    graph, _ = capture(step)
    assert target.tolist() == [0] * 6
    source.fill_(4)
    graph.replay()
    assert target.tolist() == out.tolist() == [4] * 6


def test_inputs_need_not_be_filled_in_before_the_capture():
    table, ids = torch.arange(4.0).npu(), torch.empty(2, dtype=torch.long, device="npu")
    graph, result = capture(lambda: table.index_select(0, ids))
    ids.copy_(torch.tensor([3, 1]))
    graph.replay()
    assert result.tolist() == [3, 1]
    with pytest.raises(RuntimeError, match="size"):
        capture(lambda: table + ids)


def test_vendor_operators_write_only_in_a_replay():
    cache, rows = torch.zeros(4, 8, dtype=torch.int8).npu(), torch.ones(1, 8).half().npu()
    slots = torch.tensor([[1]]).npu()
    with torch.inference_mode():
        graph, _ = capture(
            lambda: torch_npu.npu_scatter_nd_update_(
                cache, slots, torch_npu.npu_dynamic_quant(rows)[0]
            )
        )
    slots.fill_(3)
    graph.replay()
    assert cache[:, 0].tolist() == [0, 0, 0, 127]


def test_each_replay_draws_new_random_numbers():
    graph, result = capture(lambda: torch.rand(4, device="npu"))
    drawn = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        drawn.append(result.tolist())
    assert drawn[0] == drawn[2] != drawn[1]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: repr(x),
        lambda x: torch.tensor([1.0], device="npu"),
        lambda x: x.copy_(torch.ones(2), non_blocking=True),
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.npu.current_stream().record_event().synchronize(),
    ],
)
def test_a_host_synchronisation_cannot_be_captured(mistake):
    x, graph = torch.ones(2).npu(), torch.npu.NPUGraph()
    mistake(x)
    with pytest.raises(RuntimeError, match="cannot capture a host sync"), torch.npu.graph(graph):
        mistake(x)
    assert torch.npu.current_stream() == torch.npu.default_stream()
    assert x.add_(1).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="holds no graph"):
        graph.replay()


def test_other_threads_go_on_during_a_capture():
    x, found = torch.ones(1).npu(), []
    thread = threading.Thread(target=lambda: found.append((x + 1).item()))
    capture(lambda: (thread.start(), thread.join()))
    assert found == [2]


def test_misuse():
    with pytest.raises(RuntimeError, match="other than the default"):
        torch.npu.NPUGraph().capture_begin()
    with pytest.raises(RuntimeError, match="not capturing this graph"):
        torch.npu.NPUGraph().capture_end()
    graph, _ = capture(lambda: None)
    with pytest.raises(RuntimeError, match="holds a graph already"), torch.npu.graph(graph):
        pass
    with pytest.raises(RuntimeError, match="cannot be replayed while"):
        capture(graph.replay)
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_a_replay_waits_for_its_update_as_serving_stacks_arrange():
    x, out, event = torch.ones(1).npu(), torch.zeros(1).npu(), torch.npu.ExternalEvent()
    stream, handles = torch.npu.Stream(), []

    def step():
        doubled = x * 2
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.add(doubled, 0, out=out)
        handles.append(torch.npu.graph_task_group_end(stream))
        return doubled, out + 100

    graph, (doubled, result) = capture(step)
    for length in (10, 20):
        graph.replay()
        with pytest.raises(NotImplementedError, match="record the event first"):
            result.item()
        torch.npu.graph_task_update_begin(stream, handles[0])
        torch.add(doubled, length, out=out)
        torch.npu.graph_task_update_end(stream)
        event.record(stream)
        assert result.item() == 102 + length
