"""Makes `import torch_npu` and its kin give the modules under `modules`."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOME = "npu_ops.compat.device.modules"
# The real ones need a card, so ours come first.
REPLACED = {
    "acl": "acl",
    "torch.npu": "torch_npu.npu",
    "torch_npu": "torch_npu",
    "torchair": "torchair",
    "vllm_ascend.vllm_ascend_C": "vllm_ascend_C",
}
# A user may well have a module of this name, so ours comes last.
SUPPLIED = {"custom_ops": "custom_ops"}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        for theirs, ours in self._names.items():
            if f"{name}.".startswith(f"{theirs}."):
                real = importlib.util.find_spec(f"{_HOME}.{ours}{name.removeprefix(theirs)}")
                return real and ModuleSpec(name, self, origin=real.origin, loader_state=real.name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def redirect() -> None:
    sys.meta_path.insert(0, _Finder(REPLACED))
    sys.meta_path.append(_Finder(SUPPLIED))
