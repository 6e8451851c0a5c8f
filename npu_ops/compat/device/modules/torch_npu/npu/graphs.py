"""Graphs: a capture records ops and their buffers, and a replay runs them on those buffers."""

import itertools
import threading
from typing import Any

from npu_ops.compat.device import capture, watchers
from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu.npu import streams

Pool = tuple[int, int]
_pools = itertools.count(1)
_updating = threading.local()

make_graphed_callables = missing.not_emulated("torch_npu.npu.make_graphed_callables")


def graph_pool_handle() -> Pool:
    """Graphs never share memory here, so a pool is only a name."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return capture.current() is not None


class NPUGraph:
    update = missing.not_emulated("torch_npu.npu.NPUGraph.update")
    debug_dump = missing.not_emulated("torch_npu.npu.NPUGraph.debug_dump")

    def __init__(self) -> None:
        self._steps: list[capture.Step] | None = None
        self._capture: capture.Capture | None = None

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if self._steps is not None:
            raise RuntimeError("this NPUGraph holds a graph already; reset it, or make another")
        if streams.current_stream() == streams.default_stream():
            raise RuntimeError("a graph must be captured on a stream other than the default one")
        self._pool = pool or graph_pool_handle()
        self._capture = capture.Capture()

    def capture_end(self) -> None:
        if self._capture is None or self._capture is not capture.current():
            raise RuntimeError("capture_end: this thread is not capturing this graph")
        self._steps, self._capture = self._capture.finish(), None

    def replay(self) -> None:
        steps = self._captured("replay")
        if is_current_stream_capturing():
            raise RuntimeError("replay: a graph cannot be replayed while another is captured")
        watchers.launched("NPUGraph.replay", {})
        capture.replay(steps)

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> Pool:
        self._captured("pool")
        return self._pool

    def _captured(self, method: str) -> list[capture.Step]:
        if self._steps is None:
            raise RuntimeError(
                f"{method}: this NPUGraph holds no graph; a capture must succeed first"
            )
        return self._steps


class graph:
    """A context manager that captures the ops inside it into `npu_graph`."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
        stream: streams.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph, self.pool = npu_graph, pool
        self.stream_ctx = streams.stream(streams.Stream() if stream is None else stream)

    def __enter__(self) -> None:
        watchers.synchronised("torch.npu.graph")
        self.stream_ctx.__enter__()
        try:
            self.npu_graph.capture_begin(self.pool)
        except BaseException:
            self.stream_ctx.__exit__()
            raise

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.npu_graph.capture_end()
        self.stream_ctx.__exit__()
        if kind is not None:
            self.npu_graph.reset()


def _capturing(function: str) -> capture.Capture:
    if (found := capture.current()) is None:
        raise RuntimeError(f"{function}: no graph is being captured or updated")
    return found


def graph_task_group_begin(stream: Any) -> None:
    _capturing("graph_task_group_begin").cut()


def graph_task_group_end(stream: Any) -> capture.Ops:
    """Return a handle to the ops since the group began, with which they can be replaced."""
    return _capturing("graph_task_group_end").cut()


def graph_task_update_begin(stream: Any, handle: capture.Ops) -> None:
    capture.Capture()
    _updating.handle = handle


def graph_task_update_end(stream: Any) -> None:
    if (handle := vars(_updating).pop("handle", None)) is None:
        raise RuntimeError("graph_task_update_end: no update has begun")
    update = _capturing("graph_task_update_end")
    handle.recording = update.cut().recording
    update.finish()
