"""Markdown tables."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    if not columns:
        return "There are none.\n"
    first, *others = (f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True))
    return "".join([first, "|---" * len(columns) + "|\n", *others])
