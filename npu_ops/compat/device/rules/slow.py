"""The table of ops that a card runs, but slowly."""

import torch

from npu_ops.compat.device.rules.dtypes import (
    BOOL,
    COMPLEX,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    Dtypes,
    name,
    summarise,
)
from npu_ops.compat.device.rules.operands import is_mask, on_card, promoted, tensors
from npu_ops.compat.device.rules.rule import A2_A3, A5, Arguments, Condition, Rule


def _computes_in(names: str, dtypes: Dtypes) -> Condition:
    each = tuple(names.split())

    def find(arguments: Arguments) -> str | None:
        return _lacks_kernel(promoted(arguments, each), dtypes)

    return Condition(f"it computes in {summarise(dtypes)}", each, find)


def _accumulates_in(dtypes: Dtypes, result: str | None = None) -> Condition:
    """`result` is the argument that is written, if there is one."""

    def find(arguments: Arguments) -> str | None:
        dtype = promoted(arguments, ("self",))
        if dtype is None:
            return None
        default = torch.int64 if dtype in INTEGERS | BOOL else dtype
        written = arguments[result].dtype if result else default
        return _lacks_kernel(arguments["dtype"] or written, dtypes)

    names = ("self", "dtype", result) if result else ("self", "dtype")
    return Condition(f"the result is {summarise(dtypes)}", names, find)


def _lacks_kernel(dtype: torch.dtype | None, dtypes: Dtypes) -> str | None:
    if dtype is None or dtype not in dtypes:
        return None
    return f"the AI cores have no kernel for it in {name(dtype)}"


def _no_kernel(argument: str) -> Condition:
    def find(arguments: Arguments) -> str | None:
        runs = list(on_card(arguments, (argument,)))
        return "the AI cores have no kernel for it" if runs else None

    return Condition("always", (argument,), find)


def _unequal_indices(arguments: Arguments) -> str | None:
    shapes = [tuple(index.shape) for index in tensors(arguments["indices"]) if not is_mask(index)]
    if arguments["self"].is_cpu or len(set(shapes)) < 2:
        return None
    return f"the index tensors have unequal shapes: {', '.join(map(str, shapes))}"


def _strided(arguments: Arguments) -> str | None:
    for _, tensor in on_card(arguments, ("self",)):
        if not tensor.is_contiguous():
            return f"self is not contiguous, so all {tensor.numel()} of its elements are copied"
    return None


_UNEQUAL_INDICES = Condition(
    "the index tensors have unequal shapes", ("self", "indices"), _unequal_indices
)
_STRIDED = Condition("`self` is not contiguous", ("self",), _strided)
_SUMS_BEFORE_A5, _SUMS_ON_A5 = (INTEGERS - INT32) | COMPLEX, INT16 | COMPLEX
_CUMSUM = "ops-math/math/cumsum/op_api/cumsum.cpp"
_INDEX = "ops-nn/index/index/op_api/aclnn_index.cpp"
_INDEX_PUT = "ops-nn/index/index_put_v2/op_api/aclnn_index_put_impl.cpp"
_SEARCH = "ops-math/math/search_sorted/op_api/searchsorted.cpp"

# fmt: off
SLOW_PATHS = {
    "ai_cpu": (
        Rule("cumsum", _accumulates_in(_SUMS_BEFORE_A5), _CUMSUM, A2_A3),
        Rule("cumsum_", _accumulates_in(_SUMS_BEFORE_A5, "self"), _CUMSUM, A2_A3),
        Rule("cumsum.out", _accumulates_in(_SUMS_BEFORE_A5, "out"), _CUMSUM, A2_A3),
        Rule("cumsum", _accumulates_in(_SUMS_ON_A5), _CUMSUM, A5),
        Rule("cumsum_", _accumulates_in(_SUMS_ON_A5, "self"), _CUMSUM, A5),
        Rule("cumsum.out", _accumulates_in(_SUMS_ON_A5, "out"), _CUMSUM, A5),
        Rule("sort.stable sort.values_stable", _computes_in("self", INTEGERS | BOOL),
             "ops-math/math/sort/op_api/sort.cpp", A2_A3),
        Rule("topk topk.values", _computes_in("self", INTEGERS),
             "ops-math/math/topk/op_host/op_api/topk.cpp", A2_A3),
        Rule("searchsorted.Tensor searchsorted.Tensor_out searchsorted.Scalar",
             _no_kernel("sorted_sequence"), _SEARCH),
        Rule("bucketize.Tensor bucketize.Tensor_out", _no_kernel("self"), _SEARCH, A2_A3),
        Rule("bucketize.Tensor bucketize.Tensor_out", _no_kernel("self"), _SEARCH, A5, ("9.0",)),
        Rule("masked_fill_.Scalar masked_fill_.Tensor", _computes_in("self", INT64),
             "ops-math/conversion/masked_fill/op_api/masked_fill.cpp", A2_A3),
        Rule("floor_divide floor_divide_.Tensor floor_divide.out",
             _computes_in("self other", INT16), "ops-math/math/floor_div/op_api/floordiv.cpp"),
        Rule("__lshift__.Scalar __lshift__.Tensor __ilshift__.Scalar __ilshift__.Tensor",
             _no_kernel("self"), "ops-math/math/left_shift/op_api/left_shift.cpp"),
        Rule("__rshift__.Scalar __rshift__.Tensor __irshift__.Scalar __irshift__.Tensor",
             _no_kernel("self"), "ops-math/math/right_shift/op_api/right_shift.cpp", A2_A3),
        Rule("index.Tensor", _UNEQUAL_INDICES, _INDEX),
        Rule("index.Tensor", _computes_in("self", INT16), _INDEX),
        Rule("_index_put_impl_", _computes_in("self", INT16), _INDEX_PUT),
    ),
    "strided_copy": (
        Rule("index.Tensor", _STRIDED, _INDEX, A2_A3),
        Rule("_index_put_impl_", _STRIDED, _INDEX_PUT, A2_A3),
        Rule("index_select index_select.out", _STRIDED,
             "ops-nn/index/gather_v2/op_api/aclnn_index_select.cpp"),
        Rule("scatter_.src scatter_.value scatter_add_", _STRIDED,
             "ops-nn/index/scatter_elements_v2/op_api/aclnn_scatter.cpp", A2_A3),
    ),
}
# fmt: on
