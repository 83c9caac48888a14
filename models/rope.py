"""Rotary position embeddings: the frequency at which each pair of a head's dimensions rotates."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .fields import Fields

KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
# As in transformers, a kind ignores the keys that only other kinds read.
_KEYS = """rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings low_freq_factor
    high_freq_factor short_factor long_factor llama_4_scaling_beta attention_factor beta_fast beta_slow mscale
    mscale_all_dim truncate"""
_UNREAD = "max_position_embeddings finetuned attn_factor"  # published configs have these, and it reads none


@dataclass(frozen=True)
class Rope:
    """Every kind of scaling extends the context in the same way: it divides some pairs' frequencies by `factor`.

    `linear` slows them all. `llama3` and `yarn` count a pair's full rotations over the context that the model was first
    trained on. Below `slow_rotations` it is slowed, above `fast_rotations` it is left alone, and between it is blended.
    `longrope` lists a divisor for each pair instead, and a second list for sequences that outgrow that first context.
    `proportional` is `linear`, except that its last pairs do not turn at all.
    """

    width: int  # how much of a head it rotates
    theta: float
    kind: str = "default"
    factor: float = 1.0
    scale: float = 1.0  # multiplies cos and sin
    trained_positions: int = 0
    slow_rotations: float = 0.0
    fast_rotations: float = 0.0
    truncate: bool = True  # yarn's blend starts and ends on whole pairs
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()  # none if they are the same
    still_pairs: int = 0

    def context(self, max_positions: int) -> int:
        """Model cards say to add a YaRN block to the config, and leave `max_position_embeddings` as it is."""
        extended = round(self.factor * self.trained_positions) if self.kind == "yarn" else 0
        return max(max_positions, min(extended, 2**31 - 1))

    def frequencies(self, long: bool = False) -> NDArray[np.float32]:
        """Radians per position: [width / 2]."""
        # Rounded to float32 where training rounded, since an angle's error grows with the position. The power itself
        # is taken in float64, so that it does not vary with the machine's float32 routine.
        exponents = np.arange(0, self.width, 2, dtype=np.float32) / np.float32(self.width)
        plain = np.reciprocal((self.theta ** exponents.astype(np.float64)).astype(np.float32)).astype(np.float64)
        plain[len(plain) - self.still_pairs :] = 0
        if self.divisors:
            return (plain / (self.long_divisors if long else self.divisors)).astype(np.float32)
        slowed = self._slowed(plain)
        return (plain * (1 - slowed) + plain / self.factor * slowed).astype(np.float32)

    def _slowed(self, plain: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each pair's share of the slowing, from 0 to 1."""
        if self.kind == "llama3":  # blends by number of rotations
            rotations = plain * self.trained_positions / math.tau
            return np.clip((self.fast_rotations - rotations) / (self.fast_rotations - self.slow_rotations), 0, 1)
        if self.kind == "yarn":  # blends by pair index
            first, last = self._pair_that_makes(self.fast_rotations), self._pair_that_makes(self.slow_rotations)
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.width - 1)
            return np.clip((np.arange(len(plain), dtype=np.float64) - first) / (last - first or 0.001), 0, 1)
        return np.ones_like(plain)

    def _pair_that_makes(self, rotations: float) -> float:
        return self.width / 2 * math.log(self.trained_positions / (math.tau * rotations), self.theta)


def parse_rope(config: Fields, head_dim: int, partial: bool = False) -> Rope:
    """Reads `rope_theta` with `rope_scaling`, or transformers 5's `rope_parameters`."""
    fields = rope_fields(config)
    kind = fields.values["rope_type"]
    turning = (
        int(head_dim * fields.number("partial_rotary_factor")) if fields.given("partial_rotary_factor") else head_dim
    )
    width = max(turning, head_dim) if kind == "proportional" else turning
    if width != head_dim and not partial:
        fields.refuse("partial_rotary_factor", "this type of model must rotate the whole head")
    if not 0 < width <= head_dim or width % 2:
        fields.refuse("partial_rotary_factor", f"it must give an even part of the head's {head_dim} dimensions")
    if kind not in KINDS:
        fields.refuse("rope_type", f"the supported kinds are {', '.join(KINDS)}")
    fields.allow_keys(_KEYS, _UNREAD, way_out="correct it or remove it", harmless=lambda value: value is None)
    rope = Rope(width, fields.number("rope_theta", above=1), kind)
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=fields.number("factor"))
    if kind == "proportional":
        factor = fields.number("factor") if fields.given("factor") else 1.0
        return replace(rope, factor=factor, still_pairs=width // 2 - turning // 2)
    rope = replace(rope, trained_positions=fields.count("original_max_position_embeddings"))
    if kind == "yarn":
        return _yarn(rope, fields, config.count("max_position_embeddings"))
    if kind == "longrope":
        return _longrope(rope, fields, config.count("max_position_embeddings"))
    slow = fields.number("low_freq_factor")
    fast = fields.number("high_freq_factor", above=slow)
    return replace(rope, factor=fields.number("factor"), slow_rotations=slow, fast_rotations=fast)


def base_beside_yarn(given: Fields) -> dict[str, float]:
    """Model cards say to add YaRN as `rope_scaling`, which hides the `rope_parameters` that hold the model's base."""
    match given.values:
        case {"rope_parameters": {"rope_theta": theta}, "rope_scaling": {"type": "yarn"} | {"rope_type": "yarn"}}:
            return {"rope_theta": theta}
    return {}


def rope_fields(config: Fields) -> Fields:
    """One table from either spelling. Where a key is in two places, the one that transformers reads wins."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    table = config.table(key) if config.given(key) else {}
    if any(isinstance(value, dict) for value in table.values()):
        config.refuse(key, "only models with one rope for all layers are supported")
    if "factor" in table and not table.keys() & {"rope_type", "type"}:
        config.refuse(key, f"add its rope_type, one of {', '.join(KINDS)}")
    values = {
        "rope_type": table.get("type", "default"),
        "rope_theta": config.values["rope_theta"],
        "partial_rotary_factor": config.values.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.count("max_position_embeddings"),
        **table,
    }
    if config.given("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = config.values["original_max_position_embeddings"]
    return Fields(values, config.where)


def _yarn(rope: Rope, fields: Fields, max_positions: int) -> Rope:
    def optional(key: str, default: float) -> float:
        return fields.number(key) if fields.values.get(key) else default  # null and 0 both mean unset

    implied = "factor" in fields.values and not fields.given("factor")
    factor = max_positions / rope.trained_positions if implied else fields.number("factor")
    sharpening = 0.1 * math.log(max(factor, 1))
    over, under = optional("mscale", 0), optional("mscale_all_dim", 0)
    if fields.given("attention_factor"):
        scale = fields.number("attention_factor")
    elif over and under:
        scale = (1 + over * sharpening) / (1 + under * sharpening)
    else:
        scale = 1 + sharpening
    return replace(
        rope,
        factor=factor,
        scale=scale,
        slow_rotations=optional("beta_slow", 1.0),
        fast_rotations=optional("beta_fast", 32.0),
        truncate=fields.flag("truncate") if "truncate" in fields.values else True,
    )


def _longrope(rope: Rope, fields: Fields, max_positions: int) -> Rope:
    short, long = (fields.numbers(key, rope.width // 2) for key in ("short_factor", "long_factor"))
    factor = fields.number("factor") if fields.given("factor") else max_positions / rope.trained_positions
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(rope.trained_positions, 2)))
    scale = fields.number("attention_factor") if fields.given("attention_factor") else scale
    return replace(rope, scale=scale, divisors=short, long_divisors=long if long != short else ())
