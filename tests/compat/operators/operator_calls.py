"""Calls an emulated operator on its samples, and the float64 steps that the oracles share."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from npu_ops import compat
from npu_ops.compat.device.operators import OPERATORS
from npu_ops.compat.device.operators.samples import samples_of


class Arguments(SimpleNamespace):
    def __getattr__(self, name):
        """An argument that was left out."""

    def get(self, name, default):
        return vars(self).get(name, default)


def call(name, given=(), /, chip=None, cann="9.1", **changes):
    with compat.install(chip or OPERATORS[name].chips[0], cann=cann):
        return OPERATORS[name](**dict(given) | changes)


def chip_for(name, each):
    return next(chip for chip in OPERATORS[name].chips if chip in each.chips)


def sample(name, label=None):
    return next(x for x in samples_of(name) if label in (None, x.label)).arguments


def runs(*names):
    """For each sample: its label, the arguments before and after the call, and the results."""
    for name in names:
        assert samples_of(name), name
        for each in samples_of(name):
            before, after = copy.deepcopy(each.arguments), copy.deepcopy(each.arguments)
            results = call(name, after, chip=chip_for(name, each))
            yield each.label, Arguments(**before), Arguments(**after), results


def for_each(*names):
    return pytest.mark.parametrize("name", names)


def close(got, expected, dtype, tolerance=0.01):
    """Within `tolerance` of each row's peak."""
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    peak = expected.double().abs().amax(-1, keepdim=True) + 1e-30
    assert_close(got.double() / peak, expected.double() / peak, rtol=0, atol=tolerance)


def close_codes(got, expected, steps=0.51):
    assert got.dtype == torch.int8
    assert_close(got.double(), expected.double().clamp(-128, 127), rtol=0, atol=steps)


def close_dynamic(codes, scales, expected, steps=0.51):
    scale = expected.abs().amax(-1) / 127
    assert_close(scales, scale.to(scales.dtype), rtol=steps / 100, atol=0)
    close_codes(codes, expected / (scale[..., None] + 1e-300), steps)


def norm(x, gamma, epsilon):
    return torch.nn.functional.rms_norm(x.double(), gamma.shape, gamma.double(), epsilon)


def turned(real, imaginary, cos, sin):
    """A rotation as a complex product, with the real parts first."""
    z = torch.complex(real.double(), imaginary.double())
    z = z * torch.complex(cos[..., :32].double(), sin[..., :32].double())
    return torch.cat([z.real, z.imag], -1)


def turned_pairs(x, cos, sin):
    return turned(*x.unflatten(-1, (32, 2)).unbind(-1), cos, sin)


def gated(gate, linear, limit=torch.inf, alpha=1.0, bias=0.0):
    gate, linear = gate.double().clamp(max=limit), linear.double().clamp(-limit, limit)
    return gate / (1 + torch.exp(-alpha * gate)) * (linear + bias)


def from_bits(scale):
    if scale.dtype != torch.int64:
        return scale.double()
    return torch.from_numpy(scale.numpy().astype("uint32").view("float32")).double()


def owners(counts):
    return [expert for expert, count in enumerate(counts.tolist()) for _ in range(count)]


def written_rows(before, after, slots, width, nz_page=None):
    """The rows at `slots`, found by their addresses. Nothing else may have changed."""
    slot, channel = torch.as_tensor(slots).flatten()[:, None].long(), torch.arange(width)
    address = slot * width + channel
    if nz_page:
        tile = 32 // after.itemsize
        address = slot // nz_page * nz_page * width + channel // tile * nz_page * tile
        address = address + slot % nz_page * tile + channel % tile
    others = torch.ones(after.numel(), dtype=torch.bool).index_fill(0, address.flatten(), False)
    assert torch.equal(before.flatten()[others], after.flatten()[others])
    return after.flatten()[address]
