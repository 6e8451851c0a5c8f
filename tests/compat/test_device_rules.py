"""The virtual NPU's rules for plain ops. Meta tensors stand for those on the card."""

import pytest
import torch
from torch.distributed import ReduceOp
from torch.utils._python_dispatch import TorchDispatchMode

from npu_ops.backends.ascend.chips import CANN_VERSIONS
from npu_ops.compat.device.rules import reads_shapes, refusal, slow_paths, synchronisation
from npu_ops.compat.device.rules.refused import REFUSALS
from npu_ops.compat.device.rules.rule import VERSIONS
from npu_ops.compat.device.rules.slow import SLOW_PATHS
from npu_ops.compat.device.rules.waiting import SYNCHRONISATIONS

REFUSING = [rule for rules in REFUSALS.values() for rule in rules]
RULES = [*REFUSING, *SYNCHRONISATIONS, *(rule for rules in SLOW_PATHS.values() for rule in rules)]
ALL, BEFORE_A5, NONE = "A2 A3 A5", "A2 A3", ""
FP8 = torch.float8_e4m3fn


class Pinned(torch.Tensor):
    def is_pinned(self):
        return True


def card(dtype=torch.float32, shape=(4, 4)):
    return torch.empty(shape, dtype=dtype, device="meta")


def host(dtype=torch.float32, shape=(4, 4)):
    return torch.empty(shape, dtype=dtype)


def pinned(shape=(4, 4)):
    return host(shape=shape).as_subclass(Pinned)


def schema(op):
    namespace, name = op.split("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")._schema


def call(op, *values, **named):
    """The op's full name and its arguments, as the device passes them."""
    op = op if "::" in op else f"aten::{op}"
    defaults = {argument.name: argument.default_value for argument in schema(op).arguments}
    return op, {**defaults, **dict(zip(defaults, values, strict=False)), **named}


def ordinary_call(op, tensor):
    by_type = {
        "Tensor": tensor,
        "List[Tensor]": [tensor],
        "List[Optional[Tensor]]": [None, card(torch.int64, (4,))],
        "number": 1,
    }
    values = [by_type.get(str(argument.type)) for argument in schema(op).arguments]
    return call(op, *values, reduce_op=ReduceOp.SUM)


def chips_where(answer):
    return " ".join(chip for chip in ALL.split() if answer(chip))


def named(cases):
    return [pytest.param(*case, id=case[0][0]) for case in cases]


INDEX, MASK = card(torch.int64, (4,)), card(torch.bool, (4,))
RANK_8, RANK_9 = card(shape=(2,) * 8), card(shape=(2,) * 9)


def test_every_op_and_argument_in_the_table_is_in_torchs_schemas():
    for rule in RULES:
        for op in rule.overloads():
            assert {*rule.condition.names} <= {x.name for x in schema(op).arguments}, op


def test_every_op_in_the_table_reaches_the_device():
    ops = {op for rule in RULES for op in rule.overloads()} - {"aten::copy_"}
    assert [op for op in ops if not torch._C._dispatch_has_kernel_for_dispatch_key(op, "CPU")] == []


def test_every_rule_has_known_chips_and_versions_and_a_source():
    assert VERSIONS == CANN_VERSIONS
    for rule in RULES:
        assert set() < {*rule.chips} <= {"A2", "A3", "A5"}
        assert set() < {*rule.cann} <= {"9.0", "9.1", "9.2"}
        assert rule.source.startswith(("ops-math/", "ops-nn/", "op-plugin/", "pytorch/"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bool, torch.complex64, FP8])
def test_rules_read_only_the_arguments_that_they_name_and_launch_nothing(dtype):
    class NoLaunches(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            raise AssertionError(function)

    for rule in RULES:
        for op in rule.overloads():
            _, arguments = ordinary_call(op, card(dtype))
            with NoLaunches():
                rule.condition.find({name: arguments[name] for name in rule.condition.names})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_no_float_is_refused_except_by_ops_on_bits(dtype):
    ops = {op for rule in REFUSING for op in rule.overloads()}
    for op in sorted(op for op in ops if "bitwise" not in op and "shift" not in op):
        for cann in VERSIONS:
            for chip in ALL.split():
                assert refusal(*ordinary_call(op, card(dtype)), chip, cann) is None


def test_nothing_on_the_host_is_refused_waited_for_or_slow():
    for op in {op for rule in RULES for op in rule.overloads()}:
        arguments = ordinary_call(op, host(FP8, (2,) * 9).transpose(0, 1))
        assert refusal(*arguments, "A2", "9.0") is None
        assert synchronisation(*arguments) is None
        assert slow_paths(*arguments, "A2", "9.0") == []


@pytest.mark.parametrize("cann", VERSIONS)
@pytest.mark.parametrize(
    ("arguments", "chips"),
    named(
        [
            (call("copy_", card(FP8), card()), BEFORE_A5),
            (call("copy_", card(torch.bfloat16), card(FP8)), BEFORE_A5),
            (call("copy_", card(torch.int32), card(FP8)), ALL),
            (call("copy_", card(torch.float8_e5m2), card(FP8)), ALL),
            (call("copy_", card(torch.float8_e4m3fnuz), card(torch.float8_e4m3fnuz)), ALL),
            (call("copy_", card(FP8), card(FP8)), NONE),
            (call("copy_", card(FP8), host()), NONE),
            (call("copy_", host(), card(FP8)), NONE),
            (call("copy_", card(FP8, (0,)), card(shape=(1,))), NONE),
            (call("copy_", card(torch.int8), card()), NONE),
            (call("copy_", RANK_9, RANK_9), NONE),
            (call("zero_", card(FP8)), BEFORE_A5),
            (call("fill_.Scalar", card(FP8), 0), BEFORE_A5),
            (call("arange.start_out", 0, 4, out=card(torch.uint8, (0,))), ALL),
            (call("arange.start_out", 0, 4, out=card(torch.int16, (0,))), ALL),
            (call("arange.start_out", 0, 4, out=card(torch.int32, (0,))), NONE),
            (call("masked_fill_.Scalar", card(torch.uint8), MASK, 0), ALL),
            (call("masked_fill_.Tensor", card(torch.int16), MASK, host(shape=())), ALL),
            (call("masked_fill_.Scalar", card(FP8), MASK, 0), ALL),
            (call("masked_fill_.Scalar", card(torch.int8), MASK, 0), NONE),
            (call("masked_fill_.Scalar", card(torch.uint8, (0, 4)), MASK, 0), NONE),
            (call("where.self", MASK, card(torch.uint8), card(torch.uint8)), NONE),
            (call("where.self", MASK, card(FP8), card(FP8)), ALL),
            (call("index.Tensor", card(FP8), [None, INDEX]), ALL),
            (call("index_select", card(FP8), 0, INDEX), ALL),
            (call("_index_put_impl_", card(FP8), [INDEX], card(FP8)), ALL),
            (call("_index_put_impl_", card(FP8), [INDEX[:0]], card(FP8, (0, 4))), NONE),
            (call("gather", card(FP8), 0, INDEX), BEFORE_A5),
            (call("cat", [card(FP8), card(FP8)]), BEFORE_A5),
            (call("cat", [card(torch.uint16), card(torch.uint16)]), NONE),
            (call("__rshift__.Tensor", card(torch.int32, (4, 1)), card(torch.int32, (4,))), ALL),
            (call("__rshift__.Tensor", card(torch.int32, (4,)), card(torch.int32, (1, 4))), ALL),
            (call("__rshift__.Tensor", card(torch.int32), card(torch.int32, (4, 1))), NONE),
            (call("__lshift__.Tensor", card(torch.int32, (4, 1)), card(torch.int32, (4,))), NONE),
            (call("remainder.Tensor", card(torch.uint8), 3), ALL),
            (call("remainder.Tensor", card(torch.uint8), host(torch.int64, ())), ALL),
            (call("remainder.Tensor", card(torch.uint8), card(torch.int8)), ALL),
            (call("remainder.Tensor", card(torch.uint8), 3.0), NONE),
            (call("remainder.Tensor", card(torch.uint8), card(torch.int32, ())), NONE),
            (call("remainder.Tensor", card(torch.uint8), card(torch.int32, (0, 1, 1))), NONE),
            (call("clamp", card(torch.bool), 0, None), NONE),
            (call("exp", card(torch.int32)), ALL),
            (call("exp", card(torch.int64)), NONE),
            (call("neg", card(torch.uint8)), ALL),
            (call("max.dim", card(torch.int32), 0), BEFORE_A5),
            (call("amax", card(torch.int32), [0]), NONE),
            (call("mm", card(torch.int32), card(torch.int32)), ALL),
            (call("mm", card(torch.bfloat16), card(torch.bfloat16)), NONE),
            (call("searchsorted.Tensor", card(torch.bfloat16), card(torch.bfloat16)), ALL),
            (call("add.Tensor", RANK_8, RANK_8), NONE),
            (call("add.Tensor", card(), RANK_9), ALL),
            (call("mul.Tensor", RANK_9, 2), NONE),
            (call("sort.stable", RANK_9), NONE),
        ]
    ),
)
def test_which_chips_refuse_a_call(arguments, chips, cann):
    assert chips_where(lambda chip: refusal(*arguments, chip, cann)) == chips


@pytest.mark.parametrize(
    ("arguments", "chips"),
    named(
        [
            (call("index.Tensor", card(torch.complex64), [INDEX]), [ALL, BEFORE_A5, BEFORE_A5]),
            (call("index_fill_.int_Scalar", card(torch.int8)), [ALL, BEFORE_A5, BEFORE_A5]),
            (call("roll", card(torch.int16), [1]), [ALL, NONE, NONE]),
            (call("roll", card(torch.complex64), [1]), [ALL, ALL, BEFORE_A5]),
        ]
    ),
)
def test_later_cann_versions_lift_limits(arguments, chips):
    for cann, expected in zip(("9.0", "9.1", "9.2"), chips, strict=True):
        assert chips_where(lambda chip, cann=cann: refusal(*arguments, chip, cann)) == expected


def test_a_refusal_names_the_op_the_argument_the_limit_the_chip_and_the_source():
    assert refusal(*call("masked_fill_.Scalar", card(torch.uint8), MASK, 0), "A3", "9.1") == (
        "aten::masked_fill_.Scalar: self must be bfloat16, float16, float32, bool, int8, int32 or "
        "int64, got uint8 (the limit on A3 with CANN 9.1, from "
        "ops-math/conversion/masked_fill/op_api/aclnn_masked_fill_scalar.cpp)"
    )
    message = refusal(*call("add.Tensor", card(), RANK_9), "A2", "9.0")
    assert "other must have at most 8 dimensions, got 9" in message


@pytest.mark.parametrize(
    ("op", "tensor", "reduce_op", "message"),
    [
        ("allreduce_", card(torch.bool), ReduceOp.SUM, None),
        ("allreduce_", card(), ReduceOp(ReduceOp.AVG), None),
        ("allreduce_", card(shape=(2, 2, 3, 4)).permute(0, 3, 1, 2), ReduceOp.SUM, None),
        ("allreduce_", card(FP8), ReduceOp.SUM, "got float8_e4m3fn"),
        ("allreduce_", card(torch.int32), ReduceOp.BAND, "got BAND"),
        ("allreduce_", card(torch.int32), ReduceOp(ReduceOp.BOR), "got BOR"),
        ("reduce_", card(torch.int32), ReduceOp.BXOR, "got BXOR"),
        ("reduce_", card(torch.int32), torch.classes.c10d.ReduceOp(), None),
        ("allreduce_", card().T, ReduceOp.SUM, "got shape (4, 4) with strides (1, 4)"),
        ("_reduce_scatter_base_", card(torch.uint8), ReduceOp.SUM, "got uint8"),
        ("_allgather_base_", card(torch.uint8), None, None),
    ],
)
def test_hccls_limits(op, tensor, reduce_op, message):
    op, arguments = ordinary_call(f"c10d::{op}", tensor)
    found = refusal(op, {**arguments, "reduce_op": reduce_op}, "A2", "9.1")
    assert found is None if message is None else message in found


def test_only_right_shifts_and_collectives_escape_the_cache():
    ops = {op for rule in RULES for op in rule.overloads()}
    assert {op for op in ops if reads_shapes(op) and "aten" in op} == {"aten::__rshift__.Tensor"}
    assert all(reads_shapes(op) for op in ops if "c10d" in op)
    assert not reads_shapes("aten::unknown")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    named(
        [
            (call("_local_scalar_dense", card(shape=())), "reads a value"),
            (call("nonzero", card()), "size of the result"),
            (call("masked_select", card(), MASK), "size of the result"),
            (call("_unique2", card()), "size of the result"),
            (call("equal", card(), card()), "result of the comparison"),
            (call("copy_", host(), card()), "blocks"),
            (call("copy_", card(), pinned()), "blocks"),
            (call("copy_", card(), host(), True), "host memory that is not pinned"),
            (call("copy_", host(), card(), True), "host memory that is not pinned"),
            (call("copy_", card(), pinned().T, True), "strided or broadcast"),
            (call("copy_", card(), pinned((4,)), True), "strided or broadcast"),
            (call("copy_", card(), pinned(), True), None),
            (call("copy_", pinned(), card().T, True), None),
            (call("copy_", card(), card()), None),
            (call("copy_", card(shape=(0,)), host(shape=(0,))), None),
            (call("index.Tensor", card(), [None, MASK]), "boolean mask"),
            (call("index.Tensor", card(), [host(torch.int64)]), "index on the host"),
            (call("index.Tensor", card(), [None, INDEX]), None),
            (call("_index_put_impl_", card(), [MASK], card(shape=())), "boolean mask"),
            (call("_index_put_impl_", card(), [MASK], host(shape=()), True), "boolean mask"),
            (call("_index_put_impl_", card(), [MASK], host(shape=())), None),
            (call("_index_put_impl_", card(), [INDEX], card()), None),
            (call("repeat_interleave.Tensor", INDEX), "without output_size"),
            (call("repeat_interleave.Tensor", INDEX, output_size=8), None),
            (call("histc", card()), "no range"),
            (call("histc", card(), 4, 0, 4), None),
            (call("_int_mm", card(torch.int8), card(torch.int8)), "to the CPU"),
            (call("masked_fill_.Tensor", card(), MASK, card(shape=())), None),
            (call("multinomial", card(), 1), None),
        ]
    ),
)
def test_which_calls_make_the_host_wait(arguments, reason):
    found = synchronisation(*arguments)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("arguments", "ai_cpu", "strided_copy"),
    named(
        [
            (call("cumsum", card(torch.int64), 0), BEFORE_A5, NONE),
            (call("cumsum", card(torch.int32), 0), BEFORE_A5, NONE),
            (call("cumsum", card(torch.bool), 0, dtype=torch.int32), NONE, NONE),
            (call("cumsum_", card(torch.int32), 0), NONE, NONE),
            (call("cumsum.out", card(), 0, out=card(torch.int16)), ALL, NONE),
            (call("sort.stable", card(torch.int32)), BEFORE_A5, NONE),
            (call("sort.stable", card()), NONE, NONE),
            (call("topk", card(torch.int64), 2), BEFORE_A5, NONE),
            (call("searchsorted.Tensor", card(), card()), ALL, NONE),
            (call("masked_fill_.Scalar", card(torch.int64), MASK, 0), BEFORE_A5, NONE),
            (call("floor_divide", card(torch.int64), 2), NONE, NONE),
            (call("floor_divide", card(torch.int16), 2), ALL, NONE),
            (call("__rshift__.Scalar", card(torch.int32), 2), BEFORE_A5, NONE),
            (call("__lshift__.Scalar", card(torch.int32), 2), ALL, NONE),
            (call("index.Tensor", card(), [INDEX, INDEX]), NONE, NONE),
            (call("index.Tensor", card().T, [INDEX[:, None], INDEX]), ALL, BEFORE_A5),
            (call("_index_put_impl_", card()[:, :2], [INDEX], card()), NONE, BEFORE_A5),
            (call("index_select", card().T, 0, INDEX), NONE, ALL),
            (call("add.Tensor", card().T, card()), NONE, NONE),
        ]
    ),
)
def test_which_chips_run_a_call_slowly(arguments, ai_cpu, strided_copy):
    paths = {chip: dict(slow_paths(*arguments, chip, "9.1")) for chip in ALL.split()}
    assert chips_where(lambda chip: "ai_cpu" in paths[chip]) == ai_cpu
    assert chips_where(lambda chip: "strided_copy" in paths[chip]) == strided_copy


def test_a_call_that_is_slow_for_two_reasons_of_one_kind_counts_once():
    arguments = call("index.Tensor", card(torch.int16), [INDEX[:, None], INDEX])
    assert slow_paths(*arguments, "A5", "9.1") == [
        ("ai_cpu", "the index tensors have unequal shapes: (4, 1), (4,)")
    ]
