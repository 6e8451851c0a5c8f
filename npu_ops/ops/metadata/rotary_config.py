"""How rotary frequencies are scaled: as users say it, and as the kernels take it."""

import math
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.op import Arguments
from npu_ops.ops.metadata.calls import RotaryRule

SCALINGS = ("none", "linear", "dynamic", "long", "yarn", "llama3")
MAX_DIM = 1 << 16


@dataclass(frozen=True, eq=False)
class RotaryConfig:
    """A model's rotary embedding. From `factor` on, the names are those of transformers.

    Attributes:
        dim: The even number of channels that take rope. In `build_decoder_info`, 0 turns it off.
        base: Pair i rotates by base ** (-2i / dim) a token.
        scaling: none, linear, dynamic, yarn, llama3, or long, which needs `cache`.
        scale: How many times longer the context is made. It must be 1 for none.
        max_positions: For dynamic: the length past which the base grows.
        cache: float32 [dim / 2]: the frequencies, ready made. Only dynamic ignores it.
        factor: Another name for `scale`.
        original_max_position_embeddings: For yarn and llama3: the context in training. By default,
            `max_positions`.
        beta_fast, beta_slow, truncate: YaRN's blend.
        mscale, mscale_all_dim, attention_factor: YaRN's `softmax_factor` and `cos_sin_factor`.
        low_freq_factor, high_freq_factor: llama3's blend.
    """

    dim: int
    _: KW_ONLY
    base: float = 10000.0
    scaling: str = "none"
    scale: float = 1.0
    max_positions: int | None = None
    cache: Tensor | None = None
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    _rule: RotaryRule = field(init=False, repr=False)

    def __post_init__(self) -> None:
        scaling = checks.as_choice("scaling", self.scaling, SCALINGS)
        scale = checks.as_real("scale", self.scale)
        if self.factor is not None:
            factor = checks.as_real("factor", self.factor)
            if scale not in (1, factor):
                checks.refuse("factor", f"None or {scale}, since it is a name for scale", factor)
            scale = factor
        positions = checks.as_optional_size("max_positions", self.max_positions, 1)
        if scaling != "dynamic" and self.original_max_position_embeddings is not None:
            positions = checks.as_size(_ORIGINAL, self.original_max_position_embeddings, 1)
        for name in ("mscale", "mscale_all_dim", "attention_factor"):
            value = getattr(self, name)
            if value is not None:
                checks.check_not_negative(name, value)

        slow, fast = _turn_names(scaling)
        rule = RotaryRule(
            checks.as_size("dim", self.dim, 0, MAX_DIM),
            checks.as_real("base", self.base),
            scaling,
            scale,
            positions or 0,
            checks.as_real(slow, getattr(self, slow)),
            checks.as_real(fast, getattr(self, fast)),
            checks.as_flag("truncate", self.truncate),
        )
        check_rule(rule, checks.as_optional_tensor("cache", self.cache) is not None)
        object.__setattr__(self, "_rule", rule)

    @property
    def softmax_factor(self) -> float:
        """Multiply attention's scale by this. It is 1 except for YaRN with `mscale_all_dim`."""
        return self._magnitude(self.mscale_all_dim or 0) ** 2

    @property
    def cos_sin_factor(self) -> float:
        """Multiply the cosines and sines by this; transformers calls it the attention factor."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self._magnitude(1)

    def _magnitude(self, weight: float) -> float:
        stretched = self._rule.scaling == "yarn" and self._rule.scale > 1
        return 1 + 0.1 * weight * math.log(self._rule.scale) if stretched else 1.0


_ORIGINAL = "original_max_position_embeddings"


def _turn_names(scaling: str) -> tuple[str, str]:
    llama3 = scaling == "llama3"
    return ("low_freq_factor", "high_freq_factor") if llama3 else ("beta_slow", "beta_fast")


def check_rule(rule: RotaryRule, has_cache: bool) -> None:
    scaling = rule.scaling
    if scaling not in SCALINGS:
        checks.refuse("scaling", "one of " + ", ".join(SCALINGS), repr(scaling))
    if rule.dim % 2 or not 0 <= rule.dim <= MAX_DIM:
        checks.refuse("dim", f"an even number from 0 to {MAX_DIM}", rule.dim)
    checks.check_above("base", rule.base, 1 if scaling == "yarn" else 0)
    checks.check_above("scale", rule.scale, 0)
    checks.check_between("max_positions", rule.positions)
    if scaling == "none" and rule.scale != 1:
        checks.refuse("scale", "1, since scaling is none", rule.scale)
    if scaling == "dynamic" and not rule.positions:
        checks.refuse("max_positions", "a length, since scaling is dynamic", None)
    if scaling == "long" and not has_cache:
        checks.refuse("cache", "the frequencies, since scaling is long", None)
    if scaling in ("yarn", "llama3") and not has_cache:
        if not rule.positions:
            checks.refuse(_ORIGINAL, f"a length, since scaling is {scaling}", None)
        slow, fast = _turn_names(scaling)
        checks.check_above(slow, rule.slow_turns, 0)
        if scaling == "llama3" or rule.fast_turns != rule.slow_turns:
            checks.check_above(fast, rule.fast_turns, rule.slow_turns)


def rule_and_cache(args: Arguments, device: torch.device) -> tuple[RotaryRule, Tensor | None]:
    """Check a registered op's arguments. The cache is None unless the rows are copies of it."""
    rule = RotaryRule(*(vars(args)[name] for name in RotaryRule._fields))
    check_rule(rule, args.cache is not None)
    checks.check_tensor("cache", args.cache, (rule.dim // 2,), (torch.float32,), device)
    return rule, None if rule.scaling == "dynamic" else args.cache
