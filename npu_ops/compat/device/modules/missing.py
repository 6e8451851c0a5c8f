"""How a module says what it lacks. Nothing here is a mock."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn


def not_emulated(name: str) -> Any:
    """A name that code may import or use in an annotation, and that raises when it is called."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(f"the virtual NPU does not emulate {name}")

    return type(name.rpartition(".")[2], (), {"__new__": refuse})


def attribute_finder(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`: it imports a submodule on first use, and names anything else."""

    def find(name: str) -> Any:
        is_package = "__path__" in vars(importlib.import_module(module))
        if is_package and name.isidentifier() and importlib.util.find_spec(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        public = module.removeprefix(f"{__package__}.")
        raise AttributeError(f"the virtual NPU does not emulate {public}.{name}")

    return find
