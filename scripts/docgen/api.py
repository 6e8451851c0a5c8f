"""The API reference, from the signatures and docstrings of each public module's `__all__`."""

import ast
import re
import textwrap
from collections.abc import Iterator

from docgen import source

_WIDTH = 88
_FORMULA = re.compile(r"\S+ = .*[^.]", re.DOTALL)  # a sentence would end in a full stop


def render(module: str) -> str:
    names = source.evaluate(*source.find(module, "__all__"))
    return "\n\n".join(x for name in sorted(names, key=str.lower) for x in _entry(module, name))


def _entry(module: str, name: str) -> Iterator[str]:
    found = source.find(module, name)
    yield f"### `{name}`"
    if isinstance(found.node, ast.FunctionDef):
        yield _signature(name, _parameters(found.node))
    elif isinstance(found.node, ast.ClassDef) and (parameters := _constructor(found)) is not None:
        yield _signature(name, parameters)
    yield from _docstring(found.node)
    if isinstance(found.node, ast.ClassDef):
        members = [x for x in _methods(found).values() if not x.name.startswith("_")]
        for member in filter(ast.get_docstring, members):
            yield f"**{_member(name, member)}**"
            yield from _docstring(member)
        if others := [_member(name, x) for x in members if not ast.get_docstring(x)]:
            yield f"It also has {', '.join(others)}."


def _member(owner: str, member: ast.FunctionDef) -> str:
    if any("property" in ast.unparse(x) for x in member.decorator_list):
        return f"`{owner}.{member.name}`"
    return f"`{owner}.{member.name}({', '.join(_parameters(member))})`"


def _methods(found: source.Definition) -> dict[str, ast.FunctionDef]:
    bases = (source.find(found.module, ast.unparse(x)) for x in found.node.bases)
    inherited = {k: v for base in bases if base for k, v in _methods(base).items()}
    return inherited | {x.name: x for x in found.node.body if isinstance(x, ast.FunctionDef)}


def _constructor(found: source.Definition) -> list[str] | None:
    if init := _methods(found).get("__init__"):
        return _parameters(init)
    parameters = ["*"] * any("kw_only=True" in ast.unparse(x) for x in found.node.decorator_list)
    for field in (x for x in found.node.body if isinstance(x, ast.AnnAssign)):
        if ast.unparse(field.annotation).endswith("KW_ONLY"):
            parameters.append("*")
        elif not field.target.id.startswith("_"):
            parameters.append(_parameter(field.target.id, field.value))
    return parameters or None


def _parameters(function: ast.FunctionDef) -> list[str]:
    """Annotations are left out, since most of them name private converters."""
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = [_parameter(x.arg, y) for x, y in zip(positional, defaults, strict=True)]
    if given.vararg or given.kwonlyargs:
        found.append(f"*{given.vararg.arg if given.vararg else ''}")
    found += map(_parameter, (x.arg for x in given.kwonlyargs), given.kw_defaults)
    if given.kwarg:
        found.append(f"**{given.kwarg.arg}")
    return [x for x in found if x not in ("self", "cls")]


def _parameter(name: str, default: ast.expr | None) -> str:
    if default is None:
        return name
    is_computed = isinstance(default, ast.Call) or ast.unparse(default).startswith("_")
    return f"{name}={'...' if is_computed else ast.unparse(default)}"


def _signature(name: str, parameters: list[str]) -> str:
    text = f"{name}({', '.join(parameters)})"
    return f"```python\n{textwrap.fill(text, _WIDTH, subsequent_indent='    ')}\n```"


def _docstring(node: ast.AST) -> Iterator[str]:
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            yield "Arguments:" if title == "Args:" else title
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            parts = (" ".join(x.split()).partition(": ") for x in entries)
            yield "\n".join(f"- `{name}`: {_escaped(text)}" for name, _, text in parts)
        elif title in ("Returns:", "Yields:"):
            yield f"{title} {_escaped(' '.join(body.split()))}"
        elif paragraph.startswith(" ") or _FORMULA.fullmatch(paragraph):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield _escaped(paragraph)


def _escaped(text: str) -> str:
    """Outside backticks, Markdown would take a product for emphasis and `<name>` for a tag."""
    return re.sub(r"`[^`]*`|[*<]", lambda x: {"*": r"\*", "<": "&lt;"}.get(x[0], x[0]), text)
