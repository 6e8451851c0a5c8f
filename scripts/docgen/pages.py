"""Fills the generated parts of the docs.

A part lies between the lines `<!-- generated: NAME ARGUMENTS -->` and `<!-- end generated -->`.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from docgen import ROOT, api, device_rules, performance, plot, summary, support, vendor_operators

_PART = re.compile(r"^(<!-- generated: (.*?) -->\n).*?(^<!-- end generated -->)", re.M | re.S)
_GENERATORS: dict[str, Callable[..., str]] = {
    "api": api.render,
    "kernels": support.kernels,
    "missing-options": support.missing_options,
    "vendor-operators": vendor_operators.render,
    "dtype-groups": device_rules.dtype_groups,
    "refusals": device_rules.refusals,
    "synchronisations": device_rules.synchronisations,
    "slow-paths": device_rules.slow_paths,
    "machines": performance.machines,
    "results": performance.results,
    "headlines": summary.headlines,
    "slower": summary.slower,
}


def fill(page: str) -> str:
    parts = [found[2].split() for found in _PART.finditer(page)]
    shown = [op for name, *words in parts if name == "results" for op in words[1:]]
    generators = _GENERATORS | {"other-results": partial(performance.other_results, shown)}

    def generate(found: re.Match[str]) -> str:
        name, *words = found[2].split()
        return f"{found[1]}\n{generators[name](*words).strip()}\n\n{found[3]}"

    return _PART.sub(generate, page)


def expected() -> dict[Path, str]:
    """What each file with generated content should hold."""
    pages = {x: x.read_text("utf-8") for x in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}
    filled = {path: fill(page) for path, page in sorted(pages.items()) if _PART.search(page)}
    return filled | {ROOT / "docs/performance/speed.svg": plot.render()}
