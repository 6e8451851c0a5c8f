"""Prints the page docs/reference/virtual-npu-rules.md from the tables of rules."""

from collections.abc import Iterable

from npu_ops.compat.device.rules.dtypes import GROUPS, spell
from npu_ops.compat.device.rules.refused import REFUSALS
from npu_ops.compat.device.rules.rule import CHIPS, VERSIONS, Rule
from npu_ops.compat.device.rules.slow import SLOW_PATHS
from npu_ops.compat.device.rules.waiting import SYNCHRONISATIONS

COMMAND = "python -m npu_ops.compat.device.rules.page > docs/reference/virtual-npu-rules.md"

_INTRODUCTION = f"""\
# The virtual NPU's rules for plain PyTorch ops

This page lists the aten and c10d calls that the virtual NPU refuses, that make the host wait for
the card, and that a card runs slowly. The rules were read from the vendor's source, and were never
compared with a card.

The page is generated from the tables in `npu_ops/compat/device/rules`. After changing one, run:

```sh
{COMMAND}
```

## Sources

Each rule names a repository and a file in it. The paths are those of the branches for CANN 9.1.
The rules for CANN 9.2 come from a beta, so its release may differ.

| repository | branch for CANN 9.0 | for 9.1 | for 9.2 |
|---|---|---|---|
| hicann/ops-math and hicann/ops-nn | 9.0.0 | 9.1.0 | 9.2.0-beta.2 |
| Ascend/op-plugin | 26.0.0 | 26.1.0 | master, August 2026 |
| Ascend/pytorch | v2.10.0-26.0.0 | v2.10.0-26.1.0 | master, August 2026 |

## What is accepted although a card may refuse it

Where the source leaves a doubt, the call is accepted. An op that is not listed is accepted too.

- No rule refuses float64. torch_npu turns a cast to float64 into a cast to float32, so a tensor
  that is float64 here may be float32 on a card. Packed dtypes, such as float4, are not checked.
- The dtype and rank of an empty input are not checked, because torch_npu often returns early.
- The rank is not checked when an operand is a scalar, nor for `copy_`, through which torch's
  `repeat` passes a view of twice the rank.
- An op that torch builds from others is checked through its parts. So `matmul` is checked as `mm`
  or `bmm`, without CANN's limit of 6 dimensions, and `embedding` is checked as `index_select`.
  `fill_` also accepts what CANN's `constant_pad_nd` takes, and `cat` what its `stack` takes.
- `ceil`, `round` and `trunc` accept integers, although torch_npu for CANN 9.0 refuses some.

## Refusals

A call that breaks a rule raises `RuntimeError`. Tensors on the host are not checked. "Promoted"
means that only the common dtype of the arguments counts. The rules use these groups of dtypes:
"""

_WAITING = """\
## Synchronisations

These calls make the host wait for the card, on every chip and CANN version. They are counted in a
trace, and refused during graph capture. The last row lists only the commoner ops that torch_npu
lacks.
"""

_SLOW = {
    "ai_cpu": """\
## Ops on the AI CPU

The AI CPU is the chip's small scalar processor, which CANN uses when the AI cores lack a kernel.
CANN sends more calls there than these, some of them according to their sizes.
""",
    "strided_copy": """\
## Copies of a strided tensor

These ops touch only a part of a tensor, but first copy all of it if it is not contiguous.
""",
}


def render() -> str:
    groups = [(title, spell(group)) for title, group in GROUPS.items()]
    parts = [_INTRODUCTION, _table(("group", "dtypes"), groups)]
    for title, rules in REFUSALS.items():
        parts += [f"### {title}\n", _rules("requirement", rules)]
    parts += [_WAITING, _rules("reason", SYNCHRONISATIONS)]
    for kind, rules in SLOW_PATHS.items():
        parts += [_SLOW[kind], _rules("when", rules)]
    return "\n".join(parts)


def _rules(heading: str, rules: Iterable[Rule]) -> str:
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
    return _table(("ops", heading, "chips", "CANN", "source"), rows)


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    header, *body = (f"| {' | '.join(row)} |\n" for row in (headings, *rows))
    return "".join([header, "|---" * len(headings) + "|\n", *body])


if __name__ == "__main__":
    print(render(), end="")
