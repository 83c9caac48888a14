"""What sampling means: bias, penalties, mask, temperature, min-p, top-k, top-p, draw."""

import numpy as np

from ..sampling import BIAS, NO_TOKEN, RULE
from ..tensor import Array

_WORD = (1 << 64) - 1


def sample(
    logits: Array, rules: Array, history: Array, biases: Array, masks: Array, tokens: Array, logprobs: Array
) -> None:
    for row, (raw, rule) in enumerate(zip(logits, rules.view(RULE).ravel(), strict=False)):
        token = rule["forced"]
        if token < 0:
            token = _pick(_adjust(raw.copy(), rule, history, biases.view(BIAS).ravel(), masks), rule)
        tokens[row, 0] = token
        if rule["logprobs"] >= 0 and token != NO_TOKEN:
            shown = [token, *np.argsort(-raw, kind="stable")[: rule["logprobs"]]]
            tokens[row, : len(shown)] = shown
            logprobs[row, : len(shown)] = raw[shown] - np.logaddexp.reduce(raw.astype(np.float64))


def _adjust(logits: Array, rule: np.void, history: Array, biases: Array, masks: Array) -> Array:
    own = biases[rule["bias_start"] : rule["bias_stop"]]
    np.add.at(logits, own["token"], own["value"])
    seen, penalty = np.unique(history[rule["history_start"] : rule["history_stop"]]), rule["repetition_penalty"]
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    said, counts = np.unique(history[rule["answer_start"] : rule["history_stop"]], return_counts=True)
    logits[said] -= rule["frequency_penalty"] * counts + rule["presence_penalty"]
    if rule["mask"] >= 0:
        allowed = np.unpackbits(masks[rule["mask"]].view(np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf
    return logits


def _pick(logits: Array, rule: np.void) -> int:
    if not np.isfinite(logits.max()):
        return NO_TOKEN
    if rule["temperature"] == 0:
        return int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - logits.max()) / rule["temperature"])
    weights[weights < rule["min_p"]] = 0
    order = np.argsort(-weights, kind="stable")
    if rule["top_k"] > 0:
        weights[order[rule["top_k"] :]] = 0
    if rule["top_p"] < 1:
        weights[order[np.searchsorted(weights[order].cumsum(), rule["top_p"] * weights.sum()) + 1 :]] = 0
    running = weights.cumsum()
    return int(np.searchsorted(running, _uniform(int(rule["key"]), int(rule["position"])) * running[-1], side="right"))


def _uniform(key: int, position: int) -> float:
    """SplitMix64's output number `position` from the state `key`, as a fraction of one."""
    z = (key + (position + 1) * 0x9E3779B97F4A7C15) & _WORD
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & _WORD
    return ((z ^ z >> 31) >> 11) / 2**53
