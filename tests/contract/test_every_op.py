"""The rules that every op follows, checked on its samples."""

import inspect
import random
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from npu_ops import BackendUnavailable, ParametersInvalid, dispatch
from npu_ops._core import op as registration
from npu_ops._core.op import OPS
from npu_ops._core.samples import SAMPLES, Sampler, copy_to
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu import extension
from npu_ops.formats.keys import KEY_FORMATS, KeyFormat

from support.inputs.indexer import scattered

each_op = pytest.mark.parametrize("name", OPS)
each_op_with_out = pytest.mark.parametrize("name", [x for x in OPS if OPS[x].out.tensors])


def small_samples(name):
    drawn = list(SAMPLES[name].draw(Sampler(seed=3)))
    return [drawn[0], drawn[-1]][: len(drawn)]


def tensors_in(value):
    return [x for x in tree_leaves(value) if torch.is_tensor(x)]


def outcome(name, sample, wrap=lambda op: op):
    """The results, and then the arguments as the op left them."""
    given = copy_to(sample, "cpu")
    return [x.detach() for x in tensors_in([wrap(SAMPLES[name].function)(**given), given])]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def with_out(name, sample):
    results, out = SAMPLES[name].function(**sample), OPS[name].out
    results = results[0] if out.flag and isinstance(results, tuple) else results
    if torch.is_tensor(results):
        return sample | {out.parameter: torch.ones_like(results)}
    blank = [x if x is None else torch.ones_like(x) for x in results]
    return sample | {out.parameter: results._make(blank) if hasattr(results, "_make") else blank}


def test_every_op_has_samples_and_a_reference_for_all_its_options():
    assert set(OPS) == set(SAMPLES) == set(BACKENDS["reference"].kernels)
    for name, declared in OPS.items():
        supported = {x.partition("=")[0] for x in BACKENDS["reference"].kernels[name].supports}
        assert set(declared.options) <= supported, name


@pytest.mark.parametrize("source", ["cpu", "torch_npu", "pypto", "reference"])
def test_kernels_name_only_ops_and_options_that_exist(source):
    options = {option for declared in OPS.values() for option in declared.options}
    assert set(BACKENDS[source].kernels) <= set(OPS)
    for kernel in BACKENDS[source].kernels.values():
        assert {x.partition("=")[0] for x in kernel.supports} <= options


@pytest.mark.parametrize("name", BACKENDS["cpu"].kernels)
def test_a_kernel_never_gets_an_option_that_it_does_not_list(monkeypatch, name):
    seen, kernels, run = defaultdict(list), BACKENDS["cpu"].kernels, dispatch.run

    def noted(op, call, forced, options):
        if op == name and not getattr(call, "has_no_work", False):
            for option in options:
                seen[option].append(sample)
        return run(op, call, forced, options)

    monkeypatch.setattr(dispatch, "run", noted)
    drawn = list(SAMPLES[name].draw(Sampler(seed=4)))
    for sample in drawn:
        outcome(name, sample | {"backend": "reference"})
    monkeypatch.undo()
    assert bool(seen) == bool(OPS[name].options)
    real = kernels[name]
    for option, [sample, *_] in seen.items():
        others = {x for x in real.supports if x.partition("=")[0] != option}
        monkeypatch.setitem(kernels, name, real._replace(supports=others))
        with pytest.raises(BackendUnavailable, match=f"it does not implement {option}"):
            outcome(name, sample | {"backend": "cpu"})


class Recorder(TorchDispatchMode):
    def __init__(self):
        self.seen = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "npu_ops":
            self.seen[op] = arguments
        return op(*arguments, **options or {})


@pytest.mark.full
@each_op
@pytest.mark.parametrize("forced", ["cpu", "reference"])
def test_opcheck(name, forced):
    sample = small_samples(name)[0] | {"backend": forced}
    forms = [sample, with_out(name, sample)] if OPS[name].out.tensors else [sample]
    with Recorder() as recorder:
        for each in forms:
            SAMPLES[name].function(**each)
    assert len(recorder.seen) == len(forms)
    for op, arguments in recorder.seen.items():
        tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if not any(x.itemsize == 1 and x.is_floating_point() for x in tensors_in(arguments)):
            tests.append("test_schema")  # it cannot take fp8 arguments
        arguments = [
            x.nan_to_num() if torch.is_tensor(x) and x.itemsize > 1 else x for x in arguments
        ]
        assert set(torch.library.opcheck(op, arguments, test_utils=tests).values()) == {"SUCCESS"}


@each_op
def test_it_compiles_to_one_graph(name):
    sample = small_samples(name)[-1]
    sample = with_out(name, sample) if OPS[name].out.tensors else sample
    compiled = outcome(
        name, sample, lambda op: torch.compile(op, fullgraph=True, backend="aot_eager")
    )
    assert_same(compiled, outcome(name, sample))


def under_other_defaults(op):
    def run(**given):
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"):
                return op(**given)
        finally:
            torch.set_default_dtype(torch.float32)

    return run


def requiring_grad(op):
    def run(**given):
        written = {x.name for x in OPS[op.__name__].arguments if x.converter.written}
        for name, x in given.items():
            if torch.is_tensor(x) and x.is_floating_point() and name not in written:
                x.requires_grad_()
        results = op(**given)
        assert not any(x.requires_grad for x in tensors_in(results))
        return results

    return run


@each_op
@pytest.mark.parametrize(
    "wrap",
    [torch.inference_mode(), torch.autocast("cpu"), under_other_defaults, requiring_grad],
    ids=["inference", "autocast", "defaults", "grad"],
)
def test_torchs_modes_change_nothing(cpu_backend_on_best_isa, name, wrap):
    for sample in small_samples(name):
        assert_same(outcome(name, sample, wrap), outcome(name, sample))


@each_op
def test_strides_change_nothing(cpu_backend_on_best_isa, name):
    contiguous_rows = ("keys", "values") if name == "kv_attend" else ()
    for sample in small_samples(name):
        movable = {x for x, y in sample.items() if torch.is_tensor(y) and y.dtype.is_signed}
        views = {x: scattered(sample[x], random.Random(x)) for x in movable - set(contiguous_rows)}
        tolerance = 2e-2 if SAMPLES[name].tolerance else 1e-5  # sums may take another order
        for actual, expected in zip(
            outcome(name, sample | views), outcome(name, sample), strict=True
        ):
            torch.testing.assert_close(
                actual.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True
            )


@each_op_with_out
def test_out_receives_the_results_each_time(cpu_backend_on_best_isa, name):
    for sample in small_samples(name) * 2:
        given, op = with_out(name, sample), SAMPLES[name].function
        results, outs = tensors_in(op(**given)), tensors_in(given[OPS[name].out.parameter])
        assert_same(results, tensors_in(op(**sample)))
        assert [x.data_ptr() for x in results[: len(outs)]] == [x.data_ptr() for x in outs]


@each_op
def test_on_a_device_the_reference_reads_no_value(monkeypatch, name):
    """Reading a meta tensor raises, where a real device would synchronise."""
    monkeypatch.setattr(registration, "skip_kernel", registration.run_kernel)
    for sample in SAMPLES[name].draw(Sampler(seed=3)):
        results = (SAMPLES[name].function(**copy_to(sample, x)) for x in ("meta", "cpu"))
        kinds = [[(x.shape, x.stride(), x.dtype) for x in tensors_in(each)] for each in results]
        assert kinds[0] == kinds[1]


@each_op
def test_an_argument_of_the_wrong_type_is_named(name):
    sample, op = small_samples(name)[0], SAMPLES[name].function
    for each in inspect.signature(op).parameters.values():
        if each.kind != each.VAR_KEYWORD:
            with pytest.raises(ParametersInvalid, match=f"^{each.name}: expected .*, got .*object"):
                op(**sample | {each.name: object()})


def test_a_cpp_kernel_takes_exactly_its_arguments_in_any_order():
    given = {"sorted": True, "indices": torch.zeros(1, 1).int(), "lengths": None}
    scores = torch.tensor([[1.0, 3.0, 2.0]])
    extension.launch("topk", None, **given, scores=scores)
    assert given["indices"].item() == 1
    with pytest.raises(ValueError, match="needs the argument scores"):
        extension.launch("topk", None, **given)
    with pytest.raises(ValueError, match="has no argument largest"):
        extension.launch("topk", None, **given, scores=scores, largest=False)


def test_python_and_cpp_have_the_same_key_formats():
    assert extension.native.key_formats() == [
        (name, storage.itemsize, bits, group or 0, scale.itemsize if scale else 0, inline)
        for name, storage, bits, group, scale, inline in KEY_FORMATS.values()
    ]


def test_a_key_format_describes_four_bits_and_block_scales():
    mxfp4 = KEY_FORMATS["mxfp4"]
    assert (mxfp4.row_items(128), mxfp4.scale_axes(128)) == (64, (4,))
    assert mxfp4._replace(inline_scales=1).row_items(128) == 68
    flashmla = KeyFormat("flashmla", torch.float8_e4m3fn, 8, 128, torch.float32, inline_scales=1)
    assert flashmla.row_items(512) == 528
