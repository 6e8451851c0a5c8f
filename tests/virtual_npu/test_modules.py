import importlib
import json
import subprocess
import sys
import unittest

import numpy
import pytest
import torch
import torch_npu
from torch_npu.testing import common_distributed, common_utils, testcase

from npu_ops import ParametersInvalid, compat


def test_the_card_describes_itself(chip):
    name, soc, memory = {
        "A2": ("Ascend910B1", 220, 64),
        "A3": ("Ascend910_9391", 250, 64),
        "A5": ("Ascend950PR_9579", 260, 128),
    }[chip]
    assert torch.npu is torch_npu.npu
    assert (torch.npu.is_available(), torch.npu.device_count()) == (True, 2)
    assert (torch.npu.get_device_name(1), torch.npu.get_soc_version()) == (name, soc)
    assert torch.npu.get_device_properties("npu:0").total_memory == memory << 30
    assert torch.npu.utils.get_cann_version() == "9.1.0"
    assert torch.accelerator.current_accelerator().type == "npu"


def test_installing_again_changes_only_what_is_named():
    with compat.install("a5", cann="9.0"), compat.install():
        assert (torch.npu.get_soc_version(), torch.npu.utils.get_cann_version()) == (260, "9.0.0")
        compat.uninstall()
        assert (torch.npu.get_soc_version(), torch.npu.device_count()) == (260, 2)
    assert (torch.npu.get_soc_version(), torch.npu.utils.get_cann_version()) == (220, "9.1.0")
    for name, value in {"chip": "A1", "cann": "8.0", "devices": 17, "device": "npu"}.items():
        with pytest.raises(ParametersInvalid, match=f"^{name}: expected"):
            compat.install(**{name: value})


def test_the_current_card():
    with torch.npu.device("npu:1"):
        assert torch.npu.current_device() == torch.ones(1).npu().device.index == 1
    assert torch.npu.current_device() == 0
    with pytest.raises(ValueError, match="expected an npu device, got cpu"):
        torch.npu.set_device("cpu")


def test_streams_and_events():
    side, start, end = torch.npu.Stream(1), *(torch.npu.Event(enable_timing=True) for _ in "ab")
    assert side != torch.npu.Stream(1)
    start.record()
    side.wait_stream(torch.npu.current_stream(1))
    with torch.npu.stream(side), torch.npu.stream(None):
        assert (torch.npu.current_stream(), torch.npu.current_device()) == (side, 1)
        assert torch.npu.current_stream(0) == torch.npu.default_stream(0)
        torch.ones(1).npu().record_stream(side)
        done = side.record_event()
    assert torch.npu.current_device() == 0
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1)
    torch.npu.current_stream().wait_event(done)
    end.record()
    end.synchronize()
    assert all((side.query(), done.query(), start.elapsed_time(end) > 0))
    assert len({side, torch.npu.default_stream(), torch.npu.current_stream()}) == 2


RANDOM = [
    lambda device: torch.rand(64, device=device),
    lambda device: torch.randperm(64, device=device),
    lambda device: torch.ones(64, device=device).multinomial(64),
    lambda device: torch.dropout(torch.ones(64, device=device), 0.5, True),
]


@pytest.mark.parametrize("draw", RANDOM)
def test_a_card_has_random_numbers_of_its_own(draw):
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first, second = draw("npu").tolist(), draw("npu").tolist()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert second != first != draw("cpu").tolist()
    assert draw("npu:1").tolist() == first
    torch.npu.set_rng_state(state)
    with torch.random.fork_rng([0], device_type="npu"):
        assert draw("npu").tolist() == first
    assert draw("npu").tolist() == first


def test_a_generator_can_be_rewound():
    generator = torch.Generator("npu").manual_seed(7)
    first = torch.randn(4, device="npu", generator=generator)
    generator.set_offset(generator.get_offset() - 4)
    assert torch.equal(torch.randn(4, device="npu", generator=generator.clone_state()), first)
    assert (generator.initial_seed(), generator.device) == (7, first.device)
    with pytest.raises(RuntimeError, match="expected the 16 bytes"):
        generator.set_state(torch.get_rng_state())


def test_the_old_tensor_types():
    tensor = torch.npu.LongTensor([1, 2])
    assert (tensor.is_npu, tensor.dtype, tensor.tolist()) == (True, torch.long, [1, 2])
    assert isinstance(tensor.type(torch.npu.HalfTensor), torch.npu.HalfTensor)
    assert not isinstance(tensor.cpu(), torch.npu.LongTensor)


@pytest.mark.parametrize(
    "path",
    [
        "acl.rt:memcpy",
        "torch.npu.memory:NPUPluggableAllocator",
        "torch_npu.npu:make_graphed_callables",
        "torch_npu.multiprocessing.reductions:rebuild_npu_tensor",
    ],
)
def test_what_is_not_emulated_can_be_imported_and_says_so(path):
    module, name = path.split(":")
    with pytest.raises(NotImplementedError, match=f"does not emulate .*{name}"):
        getattr(importlib.import_module(module), name)(1, size=2)


def test_nothing_is_made_up():
    for module in ("torch_npu", "torch.npu", "torch_npu._C", "torch_npu._inductor", "torchair"):
        with pytest.raises(AttributeError, match=r"does not emulate .*\.npu_nonsense"):
            importlib.import_module(module).npu_nonsense  # noqa: B018
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(f"{module}.nonsense")


def test_what_serving_stacks_import():
    import torchair
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL
    from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions

    _register_atb_extensions()
    assert torch_npu._C._distributed_c10d.ProcessGroupHCCL is ProcessGroupHCCL
    x = torch.npu.mstx.mstx_range("cast")(torch_npu.npu_dtype_cast)(torch.ones(1).npu(), torch.half)
    assert x.dtype == torch.half
    with torchair.scope.npu_stream_switch("11"), torchair.scope.super_kernel("a", ""):
        assert torch_npu._C._weak_ref_tensor(x).data_ptr() == x.data_ptr()
    importlib.import_module("custom_pypto")
    assert torch.ops.custom_pypto.npu_lightning_indexer_pto.overloads()
    importlib.import_module("custom_ops")
    assert torch.ops.custom.npu_gather_selection_kv_cache.overloads()


def test_the_profiler_records_the_ops(tmp_path):
    from torch_npu import profiler

    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        experimental_config=profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
    ):
        torch.ones(2).npu().cumsum(0)
    [trace] = tmp_path.iterdir()
    assert "aten::cumsum" in {x["name"] for x in json.loads(trace.read_text())["traceEvents"]}


def test_the_vendors_test_helpers(chip):
    case = testcase.TestCase()
    host, card = common_utils.create_common_tensor([numpy.float16, 29, [4, 4]], 1, 2)
    case.assertRtolEqual([host, host.numpy()], [card, card.cpu().numpy()])
    case.assertEqual(host, card)  # noqa: PT009
    for wrong in (card * 1.01, card.float(), card[1:], card * torch.nan):
        with pytest.raises(AssertionError):
            case.assertRtolEqual(host, wrong)
    with pytest.raises(AssertionError):
        case.assertEqual(host, card + 0.01)  # noqa: PT009

    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"disable"
    with pytest.raises(unittest.SkipTest, match="needs 3 cards"):
        common_distributed.skipIfUnsupportMultiNPU(3)(lambda: 1)()
    families = {"A2": "Ascend910B", "A3": "Ascend910_93", "A5": "Ascend950"}
    assert common_utils.SupportedDevices([families.pop(chip)])(lambda: 1)() == 1
    with pytest.raises(unittest.SkipTest):
        common_utils.SupportedDevices([*families.values()])(lambda: 1)()


CUDA_CODE = """
import torch, torch.distributed as dist
from torch_npu.contrib import transfer_to_npu

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
torch.cuda.set_device("cuda:1")
with torch.device("cuda"):
    by_default = torch.ones(2)
model = torch.nn.Linear(2, 2).cuda()
made = [by_default, torch.ones(2).cuda(), torch.ones(2).to(torch.device("cuda:1")), model.weight]
made.append(torch.rand(2, device="cuda", generator=torch.Generator(device="cuda")))
assert [(str(x.device), x.is_cuda) for x in made] == [("npu:1", True)] * 5, made
assert isinstance(torch.default_generator, torch.Generator)
with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
    assert model(made[0]).dtype == torch.float16
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
assert dist.get_backend() == "hccl"
"""


def test_transfer_to_npu():
    done = subprocess.run([sys.executable, "-c", CUDA_CODE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
