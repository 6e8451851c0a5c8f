"""The tables of the virtual NPU's rules for plain PyTorch ops."""

from collections.abc import Iterable

from npu_ops.compat.device.rules.dtypes import GROUPS, spell
from npu_ops.compat.device.rules.refused import REFUSALS
from npu_ops.compat.device.rules.rule import CHIPS, VERSIONS, Rule
from npu_ops.compat.device.rules.slow import SLOW_PATHS
from npu_ops.compat.device.rules.waiting import SYNCHRONISATIONS

from docgen.tables import table


def dtype_groups() -> str:
    return table(("group", "dtypes"), [(title, spell(group)) for title, group in GROUPS.items()])


def refusals() -> str:
    return "\n".join(f"### {title}\n\n{_table('requirement', x)}" for title, x in REFUSALS.items())


def synchronisations() -> str:
    return _table("reason", SYNCHRONISATIONS)


def slow_paths(kind: str) -> str:
    return _table("when", SLOW_PATHS[kind])


def _table(heading: str, rules: Iterable[Rule]) -> str:
    rows = [
        (
            ", ".join(f"`{op}`" for op in rule.ops.split()),
            rule.condition.text,
            "all" if rule.chips == CHIPS else ", ".join(rule.chips),
            "all" if rule.cann == VERSIONS else ", ".join(rule.cann),
            f"`{rule.source}`",
        )
        for rule in rules
    ]
    return table(("ops", heading, "chips", "CANN", "source"), rows)
