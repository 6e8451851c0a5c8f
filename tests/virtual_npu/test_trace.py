import inspect

import pytest
import torch
import torch_npu

import npu_ops
from npu_ops import compat


def by_line(counts, first):
    assert {site.file for site in counts} <= {__file__}
    return {(site.line - first, site.op): count for site, count in counts.items()}


def test_events_are_counted_by_line():
    x, table = torch.ones(4, dtype=torch.long).npu(), torch.ones(4, 8).half().npu()
    first = inspect.currentframe().f_lineno + 1
    with compat.trace() as trace:
        for _ in range(3):
            x.view(2, 2).t().neg()
        x.cumsum(0)[0].item()
        torch_npu.npu_dynamic_quant(table)
        table[:, :4].index_put_((x[:1],), table[0, :4].clone())
        torch.npu.synchronize()
        torch.ones(2).sum().item()
    x.neg()
    assert by_line(trace.launches, first) == {
        (2, "aten::neg"): 3,
        (3, "aten::cumsum"): 1,
        (3, "aten::_local_scalar_dense"): 1,
        (4, "npu::npu_dynamic_quant"): 1,
        (5, "aten::copy_"): 1,
        (5, "aten::_index_put_impl_"): 1,
    }
    assert by_line(trace.synchronisations, first) == {
        (3, "aten::_local_scalar_dense"): 1,
        (6, "synchronize"): 1,
    }
    assert by_line(trace.ai_cpu_ops, first) == {(3, "aten::cumsum"): 1}
    assert by_line(trace.strided_copies, first) == {(5, "aten::_index_put_impl_"): 1}
    assert str(trace).splitlines()[0] == "Kernel launches: 8"
    assert str(trace).splitlines()[1].endswith(f"test_trace.py:{first + 2}  neg")


def test_a_librarys_ops_count_against_the_line_that_called_it():
    x = torch.ones(4, 128).bfloat16().npu()
    first = inspect.currentframe().f_lineno + 1
    with compat.trace() as outer, compat.trace() as inner:
        npu_ops.npu_dynamic_quant(x)
        torch.nn.functional.softmax(x, 0)
    assert outer.launches == inner.launches
    assert {(1, "npu::npu_dynamic_quant"), (2, "aten::_softmax")} <= {
        *by_line(inner.launches, first)
    }


def test_a_graph_is_one_launch():
    x, graph = torch.ones(2).npu(), torch.npu.NPUGraph()
    with compat.trace() as trace:
        with torch.npu.graph(graph):
            x.add_(1).mul_(2)
        graph.replay()
    assert [site.op for site in trace.launches.elements()] == ["NPUGraph.replay"]


def test_the_sync_debug_mode():
    x = torch.ones(1).npu()
    try:
        torch.npu.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            x.item()
        assert caught[0].filename == __file__
        torch.npu.set_sync_debug_mode(2)
        x + 1
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.item()
    finally:
        torch.npu.set_sync_debug_mode("default")
    assert x.item() == 1
