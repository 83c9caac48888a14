"""What sampling means: bias, penalties, mask, temperature, min-p, top-k, top-p, draw."""

import numpy as np

from ..arrays import Array
from ..sampling import BIAS, NO_TOKEN, SAMPLING_PARAMS

_WORD = (1 << 64) - 1


def sample(
    logits: Array, rules: Array, history: Array, biases: Array, masks: Array, tokens: Array, logprobs: Array
) -> None:
    for row, (raw, params) in enumerate(zip(logits, rules.view(SAMPLING_PARAMS).ravel(), strict=False)):
        token = params["forced"]
        if token < 0:
            token = _pick(_adjust(raw.copy(), params, history, biases.view(BIAS).ravel(), masks), params)
        tokens[row, 0] = token
        if params["logprobs"] >= 0 and token != NO_TOKEN:
            shown = [token, *np.argsort(-raw, kind="stable")[: params["logprobs"]]]
            tokens[row, : len(shown)] = shown
            logprobs[row, : len(shown)] = raw[shown] - np.logaddexp.reduce(raw.astype(np.float64))


def continue_draft(
    tokens: Array,
    logprobs: Array,
    rates: Array,
    chances: Array,
    drafted: Array,
    floor: Array | None = None,
    counts: Array | None = None,
    ends: Array | None = None,
    history: Array | None = None,
) -> None:
    chosen, rows, most = tokens[:, 0], np.arange(len(tokens)), rates.shape[1] - 1
    levels = np.nan_to_num(np.exp(logprobs[rows, 0]) * rates.shape[1] * (chosen >= 0)).clip(0, most).astype(int)
    drafted[:] = -1
    drafted[:, rows] = chosen, levels
    chances[rows] *= rates[rows, levels] * (chosen >= 0)
    if floor is not None and counts is not None and ends is not None and history is not None:
        inside = (ends[rows] > 0) & (ends[rows] <= len(history))
        history[ends[rows][inside] - 1] = chosen[inside]
        counts *= len(rows) > 0 and chances[rows].sum() >= floor[0]


def _known(tokens: Array, logits: Array) -> Array:
    return np.asarray((tokens >= 0) & (tokens < len(logits)))


def _adjust(logits: Array, params: np.void, history: Array, biases: Array, masks: Array) -> Array:
    own = biases[params["bias_start"] : params["bias_stop"]]
    own = own[_known(own["token"], logits)]
    np.add.at(logits, own["token"], own["value"])
    seen, penalty = np.unique(history[params["history_start"] : params["history_stop"]]), params["repetition_penalty"]
    seen = seen[_known(seen, logits)]
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    said, counts = np.unique(history[params["answer_start"] : params["history_stop"]], return_counts=True)
    said, counts = said[_known(said, logits)], counts[_known(said, logits)]
    logits[said] -= params["frequency_penalty"] * counts + params["presence_penalty"]
    if params["mask"] >= 0:
        allowed = np.unpackbits(masks[params["mask"]].view(np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf
    return logits


def _pick(logits: Array, params: np.void) -> int:
    if not np.isfinite(logits.max()):
        return NO_TOKEN
    if params["temperature"] == 0:
        return int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - logits.max()) / params["temperature"])
    weights[weights < params["min_p"]] = 0
    order = np.argsort(-weights, kind="stable")
    if params["top_k"] > 0:
        weights[order[params["top_k"] :]] = 0
    if params["top_p"] < 1:
        weights[order[np.searchsorted(weights[order].cumsum(), params["top_p"] * weights.sum()) + 1 :]] = 0
    running = weights.cumsum()
    return int(
        np.searchsorted(running, _uniform(int(params["key"]), int(params["position"])) * running[-1], side="right")
    )


def _uniform(key: int, position: int) -> float:
    """SplitMix64's output number `position` from the state `key`, as a fraction of one."""
    z = (key + (position + 1) * 0x9E3779B97F4A7C15) & _WORD
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & _WORD
    return ((z ^ z >> 31) >> 11) / 2**53
