"""Mixture of experts. Routes never leave the device, so one trace serves whichever experts a step picks."""

from dataclasses import dataclass
from typing import NamedTuple

from ..device import RingmillError, Tensor
from ..device.arrays import INT32
from ..device.features import Feature
from ..device.kinds.choices import ROUTE
from ..device.kinds.waits import FETCH_EXPERTS
from .launch import expect, launch
from .matmul import SWIGLU, Gating, Norm, project
from .reshuffle import as_blocks, scatter


@dataclass(frozen=True)
class Routes:
    """One row for each (token, chosen expert), grouped by expert, so that an expert's weights are read once.

    A row whose token is out of range is masked, as in reshuffle: `expert_swiglu` gives it zeros, and `moe_combine`
    drops it.
    """

    tokens: Tensor  # int32 [rows]
    shares: Tensor  # [rows]: the router's weight
    offsets: Tensor  # int32 [experts + 1]: where each expert's rows start
    ahead: Tensor | None = None  # the offsets of a guess at the next layer's routes, if experts are read from disk


class SigmoidRouting(NamedTuple):
    """Each expert's score is the sigmoid of its logit, and a chosen expert's share is its score times `scale`."""

    normalise: bool = True  # the scores are first divided by `epsilon` plus the sum of the chosen ones
    epsilon: float = 1e-20
    scale: float = 1.0
    groups: int = 1  # the experts lie in this many equal groups, each as good as its best two together...
    top_groups: int = 1  # ...and are chosen from this many of the best


def route(
    logits: Tensor,
    top: int,
    over_all: bool = False,
    sigmoid: SigmoidRouting | None = None,
    choice_bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> Routes:
    """Choose each token's `top` experts from logits [tokens, experts]. A tie goes to the lower expert.

    Their shares are a softmax over the chosen, or with `over_all` their parts of a softmax over every expert, or as
    `sigmoid` says. `choice_bias` [experts] is added to the sigmoids to choose by, and is no part of the shares.
    `expert_scales` [experts] multiply the shares last of all.
    """
    expect("route: logits", logits, [None, None])
    (count, experts), device = logits.shape, logits.device
    if not 1 <= top <= experts:
        raise RingmillError(f"route: cannot choose {top} of {experts} experts")
    expect("route: choice_bias", choice_bias, [experts], optional=True)
    expect("route: expert_scales", expert_scales, [experts], optional=True)
    if over_all if sigmoid else choice_bias:
        raise RingmillError("route: over_all is for a softmax, and choice_bias for sigmoid; leave the other one out")
    if sigmoid:
        device.require(Feature.SIGMOID_ROUTING)
        _check_groups(sigmoid, experts, top)
    if over_all:
        device.require(Feature.SOFTMAX_OVER_ALL)
    if expert_scales:
        device.require(Feature.EXPERT_SCALES)
    tokens, shares = device.empty((count * top,), INT32), device.empty((count * top,))
    offsets = device.empty((experts + 1,), INT32)
    made = {"tokens": tokens, "shares": shares, "offsets": offsets}
    rule = {"top": top, "over_all": int(over_all)} | (sigmoid._asdict() if sigmoid else {})
    launch(ROUTE, "Route", logits, logits=logits, choice_bias=choice_bias, expert_scales=expert_scales, **made, **rule)
    return Routes(tokens.with_live(offsets[experts:]), shares.with_live(offsets[experts:]), offsets)


def expert_swiglu(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    routes: Routes,
    norm: Norm | None = None,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    gating: Gating = SWIGLU,
) -> Tensor:
    """From a row per token to a row per route. Weights are [experts, K, N], and biases [experts, N]."""
    _fetch(up, routes)
    return project(x, up, norm, up_bias, gate, gate_bias, gating, gather=routes.tokens, offsets=routes.offsets)


def expert_squared_relu(
    x: Tensor, up: Tensor, routes: Routes, norm: Norm | None = None, bias: Tensor | None = None
) -> Tensor:
    """As `expert_swiglu`, for experts that have no gate."""
    _fetch(up, routes)
    return project(x, up, norm, bias, activation="squared_relu", gather=routes.tokens, offsets=routes.offsets)


def expert_matmul(x: Tensor, w: Tensor, routes: Routes, scale: float = 1.0, bias: Tensor | None = None) -> Tensor:
    """Each route's row of x times its expert's weights."""
    expect("expert_matmul: x", x, [routes.tokens.shape[0], None])
    _fetch(w, routes)
    return project(x, w, None, bias, scale=scale, offsets=routes.offsets)


def moe_combine(rows: Tensor, routes: Routes, into: Tensor) -> Tensor:
    """Add each route's row, times its share, to its token's row of `into`. Experts are added in number order."""
    expect("moe_combine: into", into, [None, None])
    scatter("MoeCombine", rows, routes.tokens, as_blocks(into), "sum", routes.shares)
    return into


def _check_groups(rule: SigmoidRouting, experts: int, top: int) -> None:
    groups, kept = rule.groups, rule.top_groups
    if not 1 <= kept <= groups or experts % groups or (kept < groups and experts < 2 * groups):
        raise RingmillError(
            f"route: cannot keep {kept} of {groups} groups of {experts} experts; they must be equal, of two or more"
        )
    if top > (left := experts // groups * kept):
        raise RingmillError(f"route: cannot choose {top} experts, since {kept} of {groups} groups hold only {left}")


def _fetch(w: Tensor, routes: Routes) -> None:
    """If these weights are paged, wait for the experts that have rows."""
    if isinstance(w, Tensor) and (paging := w.storage.paging):
        offsets = routes.offsets
        launch(FETCH_EXPERTS, "FetchExperts", offsets, offsets=offsets, ahead=routes.ahead, **paging.arguments)
