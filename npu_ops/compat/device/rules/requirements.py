"""The conditions in the table of refusals. Each finds what is wrong with a call."""

import torch
from torch import Tensor

from npu_ops.compat.device.rules.dtypes import (
    EIGHT_BIT_FLOATS,
    FLOATS,
    FP8,
    JUDGED,
    Dtypes,
    join,
    name,
    spell,
    summarise,
)
from npu_ops.compat.device.rules.operands import on_card, promoted
from npu_ops.compat.device.rules.rule import Arguments, Condition

MAX_RANK = 8
_BITWISE_REDUCTIONS = {5: "BAND", 6: "BOR", 7: "BXOR"}  # by their numbers in ReduceOp


def takes(names: str, dtypes: Dtypes, *, any_rank: bool = False) -> Condition:
    """Each argument has one of `dtypes`, and at most MAX_RANK dimensions unless `any_rank`."""
    each = tuple(names.split())

    def find(arguments: Arguments) -> str | None:
        for argument, tensor in on_card(arguments, each):
            if tensor.dtype in JUDGED and tensor.dtype not in dtypes:
                return f"{argument} must be {spell(dtypes)}, got {name(tensor.dtype)}"
        return None if any_rank else _too_many_dimensions(arguments, each)

    rank = "" if any_rank else f"; rank ≤ {MAX_RANK}"
    return Condition(f"{_quote(each)}: {summarise(dtypes)}{rank}", each, find)


def computes_in(names: str, dtypes: Dtypes) -> Condition:
    """As `takes`, where CANN looks only at the dtype that the arguments are promoted to."""
    each = tuple(names.split())

    def find(arguments: Arguments) -> str | None:
        dtype = promoted(arguments, each)
        if dtype is not None and dtype not in dtypes:
            return f"{join(each, 'and')} must promote to {spell(dtypes)}, got {name(dtype)}"
        return _too_many_dimensions(arguments, each)

    return Condition(
        f"{_quote(each)}, promoted: {summarise(dtypes)}; rank ≤ {MAX_RANK}", each, find
    )


def limited_rank(names: str) -> Condition:
    each = tuple(names.split())
    text = f"{_quote(each)}: rank ≤ {MAX_RANK}"
    return Condition(text, each, lambda arguments: _too_many_dimensions(arguments, each))


def contiguous(names: str) -> Condition:
    each = tuple(names.split())

    def find(arguments: Arguments) -> str | None:
        for argument, tensor in on_card(arguments, each):
            formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
            if not any(tensor.is_contiguous(memory_format=layout) for layout in formats):
                came = f"shape {tuple(tensor.shape)} with strides {tensor.stride()}"
                return f"{argument} must be contiguous, got {came}"
        return None

    return Condition(f"{_quote(each)}: contiguous", each, find, reads_shapes=True)


def unless_empty(argument: str, condition: Condition) -> Condition:
    def find(arguments: Arguments) -> str | None:
        return condition.find(arguments) if arguments[argument].numel() else None

    text = f"{condition.text}, unless `{argument}` is empty"
    return Condition(text, (*condition.names, argument), find, condition.reads_shapes)


def within_card(condition: Condition) -> Condition:
    """For copies: torch_npu moves bytes between host and card, and casts them on the host."""

    def find(arguments: Arguments) -> str | None:
        target, source = arguments["self"], arguments["src"]
        within = not target.is_cpu and not source.is_cpu and target.numel()
        return condition.find(arguments) if within else None

    return Condition(f"{condition.text}, if both are on the card", condition.names, find)


def _too_many_dimensions(arguments: Arguments, names: tuple[str, ...]) -> str | None:
    # A scalar operand selects another of CANN's functions, and not all of those check the rank.
    for value in map(arguments.__getitem__, names):
        if value.is_cpu if isinstance(value, Tensor) else isinstance(value, int | float | complex):
            return None
    for argument, tensor in on_card(arguments, names):
        if tensor.dim() > MAX_RANK:
            return f"{argument} must have at most {MAX_RANK} dimensions, got {tensor.dim()}"
    return None


def _quote(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{argument}`" for argument in names)


def _eight_bit_cast(arguments: Arguments) -> str | None:
    source, target = arguments["src"].dtype, arguments["self"].dtype
    if source == target or not {source, target} & EIGHT_BIT_FLOATS:
        return None
    return f"got src in {name(source)} and self in {name(target)}"


def _any_eight_bit_cast(arguments: Arguments) -> str | None:
    came = _eight_bit_cast(arguments)
    return came and f"a cast must be neither from nor to an 8-bit float, {came}"


def _eight_bit_cast_without_kernel(arguments: Arguments) -> str | None:
    pair = {arguments["src"].dtype, arguments["self"].dtype}
    if (pair & FP8 and pair & FLOATS) or not pair <= JUDGED:
        return None
    came = _eight_bit_cast(arguments)
    return came and f"an 8-bit float cast must be between {spell(FP8)} and {spell(FLOATS)}, {came}"


def _broadcast_left_side(arguments: Arguments) -> str | None:
    left, right = arguments["self"], arguments["other"]
    if left.is_cpu or not isinstance(right, Tensor):
        return None
    sizes = zip(reversed(left.shape), reversed(right.shape), strict=False)
    if right.dim() <= left.dim() and not any(ours == 1 != theirs for ours, theirs in sizes):
        return None
    came = f"{tuple(left.shape)} with other of {tuple(right.shape)}"
    return f"self must have the result's shape, got {came}"


def _bitwise_reduction(arguments: Arguments) -> str | None:
    # The dispatcher's boxed ReduceOp has a method where Python's has an attribute.
    operation = arguments["reduce_op"]
    if hasattr(operation, "op"):
        operation = operation.op
    number = operation() if isinstance(operation, torch.ScriptMethod) else operation
    came = _BITWISE_REDUCTIONS.get(int(number))
    return came and f"reduce_op must be SUM, AVG, PRODUCT, MIN, MAX or PREMUL_SUM, got {came}"


NO_EIGHT_BIT_CAST = Condition(
    "`self`, `src`: no cast from or to an 8-bit float", ("self", "src"), _any_eight_bit_cast
)
FP8_CAST_WITH_FLOATS = Condition(
    "`self`, `src`: no cast from or to an 8-bit float, except between fp8 and floats",
    ("self", "src"),
    _eight_bit_cast_without_kernel,
)
SELF_IS_NOT_BROADCAST = Condition(
    "`self`: the shape of the result", ("self", "other"), _broadcast_left_side, reads_shapes=True
)
NO_BITWISE_REDUCTION = Condition(
    "`reduce_op`: not BAND, BOR or BXOR", ("reduce_op",), _bitwise_reduction, reads_shapes=True
)
