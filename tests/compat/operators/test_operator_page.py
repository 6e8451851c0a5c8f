"""Run this file to write docs/reference/vendor-operators.md from the declarations."""

import textwrap
from pathlib import Path

from npu_ops._core.constraints import listed
from npu_ops.compat.device.operators import OPERATORS

PAGE = Path(__file__).parents[3] / "docs" / "reference" / "vendor-operators.md"
COMMAND = "python tests/compat/operators/test_operator_page.py"
INTRODUCTION = f"""\
# The virtual NPU's vendor operators

The virtual NPU emulates these {len(OPERATORS)} operators on the CPU. None of them has been compared with a card.
Each follows the vendor's schema and refuses input outside the limits that we know of. A mode that
is not emulated raises `NotImplementedError`, which names it. The operators have no gradients.

Where the vendor leaves part of a result unwritten, the emulation fills it with NaN, or with -1 for
integers. Where a card would read or write out of bounds, the emulation raises an error instead.

This page is generated from the operators' declarations by
`{COMMAND}`.

## How they are verified

| check | operators | command |
|---|---|---|
| Values, against an oracle in the tests | All that run on one card | `scripts/test.sh tests/compat/operators` |
| Values on two virtual cards, against all the experts in one place | The four that communicate | `python -m npu_ops run -m pytest tests/virtual_npu` |
| Schemas, against the torch_npu 2.13.0 wheel | Those in `npu`, except sgl-kernel-npu's two | `scripts/test_ascend.sh` |
| Results' shapes and dtypes, against that wheel's meta functions | The same, except `npu_convert_weight_to_int4pack`, which has none | `scripts/test_ascend.sh` |

The tables below say what was read to establish each operator's meaning. "op-plugin" is
Ascend/op-plugin, which holds torch_npu's operators. An operator is listed for A5 unless its source
shows that A5 lacks it; where the vendor documents only A2 and A3, A5 gets the same limits.

## Comparing them with a card

On a machine with a card and the real torch_npu, run:

```bash
python -m npu_ops check --vendor
```

It calls each operator on seeded samples, on the card and in the emulation, and prints a table. It
compares the results and every tensor argument afterwards. Floats may differ by 3% of their row's
peak and 8-bit codes by 2, and an indexer's selection is compared without its order. Other
projects' operators are checked if those projects are installed, and the four that communicate are
left out. If a row says `FAILED`, please send us the whole table.
"""  # noqa: E501
NAMESPACES = {
    "npu": "These are `torch.ops.npu.NAME` and `torch_npu.NAME`.",
    "atb": "This is `torch.ops.atb.NAME` and `torch_npu.NAME`.",
    "_C_ascend": "These are vllm-ascend 0.23.0's own, as `torch.ops._C_ascend.NAME`.",
    "custom": """These are cann-recipes-infer's, as `torch.ops.custom.NAME`. SGLang can also call a
    `custom::npu_mla_prolog_v3`, which is not emulated because no source gives its schema.""",
    "custom_pypto": "These are cann-recipes-infer's too, as `torch.ops.custom_pypto.NAME`.",
}


def row(operator):
    arguments = [f"`{name}`" for name in operator.unemulated]
    missing = [operator.missing, f"Setting {listed(arguments)}." if arguments else ""]
    cells = f"`{operator.name}`", ", ".join(operator.chips), operator.modes, " ".join(missing)
    return "| " + " | ".join(" ".join(x.split()) for x in (*cells, operator.source)) + " |"


def page():
    assert {each.namespace for each in OPERATORS.values()} == set(NAMESPACES)
    lines = [INTRODUCTION]
    for namespace, text in NAMESPACES.items():
        lines += [f"## `{namespace}`", "", textwrap.fill(" ".join(text.split()), 100), ""]
        lines += ["| operator | chips | emulated | not emulated | read in |", "|---" * 5 + "|"]
        lines += [row(x) for _, x in sorted(OPERATORS.items()) if x.namespace == namespace]
        lines += [""]
    return "\n".join(lines)


def test_the_page_is_not_stale():
    assert PAGE.read_text("utf-8") == page(), f"run `{COMMAND}`"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
