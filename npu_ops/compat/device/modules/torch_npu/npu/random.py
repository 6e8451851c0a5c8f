"""Each card's default generator of random numbers."""

from collections.abc import Iterable

import torch
from torch import Tensor

from npu_ops.compat.device import native
from npu_ops.compat.device.modules.torch_npu.npu.utils import Device, device_count, index_of


def default_generator(device: Device = None) -> torch.Generator:
    generator: torch.Generator = native.controls.default_generator(index_of(device))
    return generator


def default_generators() -> tuple[torch.Generator, ...]:
    return tuple(map(default_generator, range(device_count())))


def manual_seed(seed: int) -> None:
    default_generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in default_generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    default_generator().seed()


def seed_all() -> None:
    manual_seed_all(default_generator().seed())


def initial_seed() -> int:
    return default_generator().initial_seed()


def get_rng_state(device: Device = "npu") -> Tensor:
    return default_generator(device).get_state()


def set_rng_state(new_state: Tensor, device: Device = "npu") -> None:
    default_generator(device).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [generator.get_state() for generator in default_generators()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
