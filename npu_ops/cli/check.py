"""Runs every op on every usable back end, and compares it with the reference on the CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from npu_ops._core.op import OPS
from npu_ops._core.samples import SAMPLES, Sampler
from npu_ops._progress import working
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu import extension
from npu_ops.cli import targets
from npu_ops.cli.comparison import Target, compare
from npu_ops.cli.table import print_table
from npu_ops.errors import BackendUnavailable


def _variants(target: Target) -> Iterator[tuple[str, AbstractContextManager[None]]]:
    name, device = target
    if name == "cpu":
        for isa in extension.USABLE_ISAS:
            yield f"cpu ({isa})", extension.forced_isa(isa)
    else:
        where = BACKENDS[name].simulator() if device == "cpu" else targets.label(device)
        yield f"{name} ({where})", nullcontext()


def _outcome(op: str, target: Target) -> str:
    passed, reasons = 0, []
    for sample in SAMPLES[op].draw(
        Sampler(finite=target.is_vendor, long_rows=target.backend != "cpu")
    ):
        try:
            compare(op, sample, target)
            passed += 1
        except Exception as error:  # one failure must not hide the other rows
            message = " ".join(str(error).split())
            # Only the dispatcher's reasons are limits. A kernel that does not compile has failed.
            if not isinstance(error, BackendUnavailable) or "back end cannot run" not in message:
                return f"FAILED: {type(error).__name__}: {message}"
            reasons.append(message)
    if not passed:
        return f"not run: {reasons[0]}"
    return f"ok on {passed} cases; {len(reasons)} are outside its limits" if reasons else "ok"


def run(only: str | None) -> int:
    rows: list[tuple[str, str, str]] = []
    for name, backend in BACKENDS.items():
        if only not in (None, name):
            continue
        if reason := backend.unusable():
            print(f"The {name} back end is not usable: {reason}")
        elif device := targets.device_for(name, simulate=only is not None):
            for label, forced in _variants(target := Target(name, device)):
                ops = [op for op in OPS if op in backend.kernels]
                with forced, working(f"Checking {label}") as at_step:
                    for number, op in enumerate(ops, 1):
                        at_step(f"{op}, {number} of {len(ops)}")
                        rows.append((op, label, _outcome(op, target)))
        elif simulator := backend.simulator():
            print(f"The {name} back end has no device; `--backend {name}` uses the {simulator}.")
    if rows:
        print_table(("op", "back end", "against the reference"), rows)
    passed, failed = (sum(row[2].startswith(word) for row in rows) for word in ("ok", "FAILED"))
    print(f"\n{passed} ok, {failed} failed" if passed or failed else "Nothing was checked.")
    return 1 if failed or not passed else 0
