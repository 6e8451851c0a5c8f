"""What an op's annotations mean: each argument's type in the schema, and how a value gets there."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import torch
from torch import Tensor

from npu_ops._core import checks


@dataclass(frozen=True, eq=False)
class Converter:
    """Goes in `Annotated`. `convert(name, value, *reads)` checks a value and returns the schema's.

    Attributes:
        reads: Other arguments that it needs.
        default: The schema's default, where converting the signature's would not give it.
        expands_to: The schema's names, if the argument becomes several there.
        written: Whether the op writes to this tensor.
    """

    schema_type: str
    convert: Callable[..., Any]
    reads: tuple[str, ...] = ()
    default: object = None
    expands_to: tuple[str, ...] = ()
    written: bool = False


def one_of(choices: Collection[str]) -> Converter:
    return Converter("str", partial(checks.as_choice, choices=choices))


def dtype_in(dtypes: Collection[torch.dtype]) -> Converter:
    return Converter("ScalarType", partial(checks.check_dtype, dtypes=dtypes))


Count = Annotated[int, Converter("SymInt", checks.as_count)]
Size = Annotated[int, Converter("SymInt", checks.as_size)]  # may vary within a compiled graph
Ratio = Annotated[int, Converter("int", partial(checks.as_size, least=1, most=checks.MAX_RATIO))]
Finite = Annotated[float, Converter("float", checks.as_finite)]
WRITTEN = Converter("Tensor", checks.as_tensor, written=True)
Written = Annotated[Tensor, WRITTEN]

INTEGERS = Converter("Tensor", checks.as_integers)
_BY_TYPES: dict[frozenset[Any], Converter] = {frozenset(get_args(checks.Integers)): INTEGERS} | {
    frozenset([kind]): Converter(schema_type, convert)
    for kind, schema_type, convert in (
        (Tensor, "Tensor", checks.as_tensor),
        (bool, "bool", checks.as_flag),
        (int, "int", checks.as_integer),
        (float, "float", checks.as_real),
        (str, "str", partial(checks.as_instance, kind=str)),
        (list[int], "int[]", partial(checks.as_instance, kind=list)),
        (torch.dtype, "ScalarType", partial(checks.as_instance, kind=torch.dtype)),
    )
}


def converter_of(annotation: Any) -> tuple[Converter, bool]:
    """Return it, and whether None passes by it unchanged."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    own = [get_args(each)[1] for each in members if get_origin(each) is Annotated]
    return own[0] if own else _BY_TYPES[frozenset(members) - {NoneType}], NoneType in members


def is_plain(converter: Converter) -> bool:
    """Whether torch's schema already refuses all that it would."""
    return converter.schema_type.startswith("Tensor") or converter in _BY_TYPES.values()
