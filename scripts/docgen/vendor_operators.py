"""The tables of the virtual NPU's vendor operators, from their declarations."""

from npu_ops._core.constraints import listed
from npu_ops.compat.device.operators import OPERATORS, Operator

from docgen.tables import table


def render(namespace: str) -> str:
    rows = [_row(x) for _, x in sorted(OPERATORS.items()) if x.namespace == namespace]
    return table(("operator", "chips", "emulated", "not emulated", "read in"), rows)


def _row(operator: Operator) -> list[str]:
    arguments = [f"`{name}`" for name in operator.unemulated]
    missing = [operator.missing, f"Setting {listed(arguments)}." if arguments else ""]
    cells = f"`{operator.name}`", ", ".join(operator.chips), operator.modes, " ".join(missing)
    return [" ".join(x.split()) for x in (*cells, operator.source)]
