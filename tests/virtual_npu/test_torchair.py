"""torchair as torch.compile's back end, and the names that vllm-ascend only looks up."""

import importlib

import pytest
import torch
import torchair

from npu_ops import compat


def test_its_eager_mode_runs_the_graph_with_the_registered_replacements():
    def pattern(x):
        return x.sin().cos()

    torchair.register_replacement(pattern, lambda x: x.tanh(), [torch.ones(3, device="npu")])
    config = torchair.CompilerConfig()
    config.mode, config.debug.run_eagerly = "reduce-overhead", True
    backend = torchair.get_npu_backend(compiler_config=config)
    compiled = torch.compile(lambda x, y: y.add_(pattern(x)), backend=backend, fullgraph=True)
    x, y = torch.arange(3.0, device="npu"), torch.ones(3, device="npu")
    with compat.trace() as counts:
        compiled(x, y)
    assert "aten::tanh" in {site.op for site in counts.launches}
    torch.testing.assert_close(y.cpu(), 1 + torch.arange(3.0).tanh())


def test_its_other_modes_and_options_are_named():
    config = torchair.CompilerConfig()
    backend = torchair.get_npu_backend(compiler_config=config)
    with pytest.raises(RuntimeError, match=r"does not emulate torchair\.get_npu_backend, unless"):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1, device="npu"))
    with pytest.raises(AttributeError, match="does not emulate torchair's option graph_dump"):
        config.debug.graph_dump = True


def test_a_name_that_is_only_looked_up_refuses_a_call():
    importlib.import_module("npu_ops.compat.device.modules.vllm_ascend_C")
    x = torch.ones(2, device="npu")
    with pytest.raises(NotImplementedError, match=r"emulate torch\.ops\._C_ascend\.bgmv_expand"):
        torch.ops._C_ascend.bgmv_expand(x, x, x, x, 0, 1)
    with pytest.raises(NotImplementedError, match=r"emulate fla_npu\.ops\.ascendc\.recurrent_kda"):
        importlib.import_module("fla_npu.ops.ascendc").recurrent_kda()
