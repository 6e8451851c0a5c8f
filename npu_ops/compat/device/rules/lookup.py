"""Finds the rules that apply to a call."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from npu_ops.compat.device.rules.refused import REFUSALS
from npu_ops.compat.device.rules.rule import Arguments, Rule
from npu_ops.compat.device.rules.slow import SLOW_PATHS
from npu_ops.compat.device.rules.waiting import SYNCHRONISATIONS


def refusal(op: str, arguments: Arguments, chip: str, cann: str) -> str | None:
    """The message of the RuntimeError that the call raises, if it does.

    Unless `reads_shapes(op)`, the answer depends only on each tensor's dtype, rank, emptiness and
    device, and on each scalar's kind.
    """
    for rule, found in _findings(_refusals().get(op, ()), arguments, chip, cann):
        return f"{op}: {found} (the limit on {chip} with CANN {cann}, from {rule.source})"
    return None


def reads_shapes(op: str) -> bool:
    """Whether `refusal` must be asked about every call of `op`."""
    return any(rule.condition.reads_shapes for rule in _refusals().get(op, ()))


def synchronisation(op: str, arguments: Arguments) -> str | None:
    """Why the call makes the host wait for the card, if it does."""
    for rule in _synchronisations().get(op, ()):
        if reason := rule.condition.find(arguments):
            return reason
    return None


def slow_paths(op: str, arguments: Arguments, chip: str, cann: str) -> list[tuple[str, str]]:
    """Each way in which the call is slow: "ai_cpu" or "strided_copy", once, with the reason."""
    paths = []
    for kind in SLOW_PATHS:
        for _, reason in _findings(_slow_paths(kind).get(op, ()), arguments, chip, cann):
            paths.append((kind, reason))
            break
    return paths


def _findings(
    rules: Iterable[Rule], arguments: Arguments, chip: str, cann: str
) -> Iterator[tuple[Rule, str]]:
    for rule in rules:
        if chip in rule.chips and cann in rule.cann and (found := rule.condition.find(arguments)):
            yield rule, found


@cache
def _refusals() -> dict[str, list[Rule]]:
    return _by_op(chain.from_iterable(REFUSALS.values()))


@cache
def _synchronisations() -> dict[str, list[Rule]]:
    return _by_op(SYNCHRONISATIONS)


@cache
def _slow_paths(kind: str) -> dict[str, list[Rule]]:
    return _by_op(SLOW_PATHS[kind])


def _by_op(rules: Iterable[Rule]) -> dict[str, list[Rule]]:
    index: dict[str, list[Rule]] = {}
    for rule in rules:
        for op in rule.overloads():
            index.setdefault(op, []).append(rule)
    return index
