"""Runs every op on every usable back end, and compares it with the reference."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from npu_ops import dispatch
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu import extension
from npu_ops.cli.comparisons import CHECKS
from npu_ops.cli.table import print_table


def _variants(backend: str) -> Iterator[tuple[str, AbstractContextManager[None]]]:
    if backend == "cpu":
        for isa in extension.USABLE_ISAS:
            yield f"cpu ({isa})", extension.forced_isa(isa)
    else:
        yield backend, nullcontext()


def _outcome(op: str, backend: str, device: str) -> str:
    try:
        CHECKS[op](backend, device)
    except Exception as error:  # one failure must not hide the other rows
        return f"FAILED: {type(error).__name__}: " + " ".join(str(error).split())
    return "ok"


def run() -> int:
    rows: list[tuple[str, str, str]] = []
    for name, backend in BACKENDS.items():
        if backend.device_type is None:
            continue  # the reference itself
        if reason := backend.unusable():
            print(f"The {name} back end is not usable: {reason}")
            continue
        for label, forced in _variants(name):
            with forced:
                ops = (op for op in dispatch.OPS if op in backend.kernels)
                rows += [(op, label, _outcome(op, name, backend.device_type)) for op in ops]
    if not rows:
        print("Only the reference is usable, so nothing was checked.")
        return 1
    print_table(("op", "back end", "against the reference"), rows)
    failed = sum(outcome != "ok" for _, _, outcome in rows)
    print(f"\n{len(rows) - failed} ok, {failed} failed")
    return 1 if failed else 0
