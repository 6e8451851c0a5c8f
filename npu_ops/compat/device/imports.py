"""Makes `import torch_npu` and its kin give the modules under `modules`."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOME = "npu_ops.compat.device.modules"
# The real ones need a card, so ours come first.
REPLACED = {
    "acl": "acl",
    "custom_pypto": "custom_pypto",
    "fla_npu": "fla_npu",
    "torch.npu": "torch_npu.npu",
    "torch_npu": "torch_npu",
    "torchair": "torchair",
    "triton.language.extra.cann": "triton_cann",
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


class _Follower(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            spec.loader, spec.loader_state = self, spec.loader
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        loader = module.__loader__ = module.__spec__.loader = module.__spec__.loader_state
        loader.exec_module(module)
        self._action()


def after(package: str, action: Callable[[], None]) -> None:
    """Call `action` once someone else has imported this top-level package."""
    if sys.modules.get(package) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Follower(package, action))


def redirect() -> None:
    sys.meta_path.insert(0, _Finder(REPLACED))
    sys.meta_path.append(_Finder(SUPPLIED))
