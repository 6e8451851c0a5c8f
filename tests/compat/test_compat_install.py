"""Putting the stand-in in torch_npu's place, and taking it away."""

import importlib
import importlib.util
import sys

import pytest
import torch

from npu_ops import ParametersInvalid, compat


@pytest.fixture(autouse=True)
def no_torch_npu_is_left():
    yield
    compat.uninstall()
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
        del sys.modules[name]


def assert_absent():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch_npu")
    assert not hasattr(torch, "npu")
    assert not hasattr(torch.ops.npu, "npu_dynamic_quant")


def test_install_and_uninstall_twice():
    for _ in range(2):
        assert_absent()
        compat.install()
        import torch_npu.npu

        assert torch_npu is compat.torch_npu
        assert importlib.util.find_spec("torch_npu") is not None
        assert (torch.npu.is_available(), torch.npu.device_count()) == (False, 0)
        assert torch.ops.npu.npu_dynamic_quant(torch.ones(1, 2))[0].tolist() == [[127, 127]]
        compat.uninstall()
    assert_absent()


def test_with_blocks_nest_and_restore_the_chip():
    with compat.install("a2"):
        with compat.install("A5"):
            assert (torch.npu.get_soc_version(), torch.npu.get_device_name()[:9]) == (
                260,
                "Ascend950",
            )
            with compat.install(), pytest.raises(RuntimeError, match="no particular chip"):
                torch.npu.get_soc_version()
        assert torch.npu.get_soc_version() == 220
    assert_absent()


def test_an_unknown_chip_installs_nothing():
    with pytest.raises(ParametersInvalid, match="chip: expected one of A2, A3, A5, got '910B'"):
        compat.install("910B")
    assert_absent()


def test_what_we_lack_is_named(torch_npu):
    for module in (torch_npu, torch_npu.npu, torch.ops.npu):
        with pytest.raises(AttributeError, match="npu_rms_norm"):
            _ = module.npu_rms_norm


def write_package(folder, monkeypatch, source):
    (folder / "torch_npu").mkdir()
    (folder / "torch_npu" / "__init__.py").write_text(source)
    (folder / "torch_npu" / "part.py").write_text("")
    monkeypatch.syspath_prepend(folder)


def test_a_working_torch_npu_is_never_shadowed(tmp_path, monkeypatch):
    write_package(tmp_path, monkeypatch, "real = True")
    with compat.install("A2"):
        assert importlib.import_module("torch_npu").real
        assert not hasattr(torch, "npu")
    compat.uninstall()
    assert sys.modules["torch_npu"].real


def test_one_that_lacks_cann_is_replaced(tmp_path, monkeypatch):
    write_package(tmp_path, monkeypatch, "from . import part\nraise ImportError('libhccl.so')")
    with compat.install():
        assert importlib.import_module("torch_npu") is compat.torch_npu
        assert "torch_npu.part" not in sys.modules


def test_a_version_of_cann_needs_a_chip_and_several_cards_need_the_device():
    with compat.install("A5", cann="9.0"):
        from torch_npu.npu.utils import get_cann_version

        assert get_cann_version() == "9.0.0"
    with pytest.raises(ParametersInvalid, match="chip: expected a chip, to go with cann"):
        compat.install(cann="9.0")
    with pytest.raises(ParametersInvalid, match="devices: expected 1 without device=True"):
        compat.install(devices=2)
    with pytest.raises(RuntimeError, match="needs the virtual NPU"), compat.trace():
        pass
