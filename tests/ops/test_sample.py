from collections import Counter

import numpy as np
import pytest

from ringmill import ops
from ringmill.device.arrays import FLOAT32, INT32
from ringmill.device.sampling import BIAS, NO_TOKEN, SAMPLING_PARAMS
from support.devices import assert_same_bits, assert_within
from support.oracle import ROUNDING

DEFAULTS = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "forced": -1, "logprobs": -1, "mask": -1}
# The first outputs of the reference SplitMix64 from this state.
KEY = 1234567
SPLITMIX = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431, 16408922859458223821]

FILTERS = [
    {},
    {"temperature": 0.6},
    {"temperature": 2, "top_k": 7},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
]


def sample(device, logits, rows=None, history=(0,), biases=((0, 0),), allowed=None, **fields):
    """Tokens and logprobs. Each of a rule's fields is one value for all rows, or one for each."""
    logits = np.atleast_2d(np.asarray(logits, FLOAT32))
    rows, vocab = rows or len(logits), logits.shape[1]
    records = np.zeros(rows, SAMPLING_PARAMS)
    for name, value in (DEFAULTS | fields).items():
        records[name] = value
    masks = np.zeros((len(allowed or [()]), -(-vocab // 32)), np.uint32)
    for mask, tokens in zip(masks, allowed or [()], strict=True):
        for token in tokens:
            mask[token // 32] |= 1 << token % 32
    arrays = records.view(INT32).reshape(rows, -1), history, np.array(list(biases), BIAS).view(INT32).reshape(-1, 2)
    rules = ops.SamplingTensors(*map(device.tensor, (*arrays, masks.view(INT32))))
    tokens, logprobs = ops.sample(device.tensor(np.broadcast_to(logits, (rows, vocab)), 1, np.nan), rules)
    return tokens.numpy(), logprobs.numpy()


def draw(*arguments, **fields):
    return sample(*arguments, **fields)[0][:, 0].tolist()


def drawn(device, logits, **fields):
    """The tokens that turn up in 200 draws."""
    return set(draw(device, logits, 200, position=np.arange(200), **fields))


def distribution(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.lexsort((np.arange(len(logits)), -logits))
    ranked = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    ranked = ranked[ranked >= min_p][: top_k or None]
    if top_p < 1:
        ranked = ranked[ranked.cumsum() - ranked < top_p * ranked.sum()]
    return np.bincount(order[: len(ranked)], ranked / ranked.sum(), len(logits))


@pytest.mark.parametrize("vocab", [1, 2, 63, 64, 65, 300, 32000, 49155, 128256])
def test_greedy(device, normal, vocab):
    logits = normal(4, vocab) - 50
    logits[0, 0] = logits[1, -1] = logits[2, vocab // 2] = logits[2, -1] = -1
    assert draw(device, logits, temperature=0) == [0, vocab - 1, vocab // 2, logits[3].argmax()]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("varying", ["key", "position"])
def test_draws_follow_the_distribution(device, rng, filters, varying):
    logits, draws = np.full(70, -np.inf, FLOAT32), 1500
    logits[rng.permutation(70)[:16]] = np.linspace(0, 2, 16)
    expected = distribution(logits, **filters) * draws
    counts = np.bincount(draw(device, logits, draws, **filters, **{varying: np.arange(draws)}), minlength=70)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    counts, expected = counts[counts > 0], expected[counts > 0]
    # Laurent and Massart's bound, which a chi-square variable passes less than once in e^10.
    freedom = len(counts) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 2 * np.sqrt(10 * freedom) + 2 * 10


@pytest.mark.parametrize("filters", [*FILTERS, {"top_k": 5000}, {"top_p": 0.999}], ids=str)
@pytest.mark.parametrize("vocab", [49155, 128256])
def test_the_token_is_where_the_keyed_random_number_falls(device, normal, filters, vocab):
    logits = normal(vocab) * 3
    shares, tokens = distribution(logits, **filters), draw(device, logits, 5, key=KEY, position=range(5), **filters)
    assert shares[tokens].all()
    # A weight has 3 roundings of an exponent of up to 50, and a block's sum 64, above the division and below it.
    bound = 2 * (3 * 50 + 64) * ROUNDING
    middles = shares.cumsum()[tokens] - shares[tokens] / 2
    assert_within(np.array(SPLITMIX, float) / 2**64, middles, shares[tokens] / 2 + bound)


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({"top_k": 1}, {1}),
        ({"top_k": 3}, {1, 3, 4}),
        ({"top_k": 5}, {0, 1, 3, 4, 5}),
        ({"top_k": 6}, {0, 1, 2, 3, 4, 5}),
        ({"top_k": 1000}, {0, 1, 2, 3, 4, 5}),
        ({"top_p": 0}, {1}),
        ({"top_p": 0.3}, {1, 3}),
        ({"top_p": 0.85}, {0, 1, 3, 4, 5}),
        ({"top_k": 4, "top_p": 0.5}, {1, 3}),
        ({"min_p": 1}, {1, 3, 4, 5}),
        ({"min_p": 0.49}, {0, 1, 2, 3, 4, 5}),
        ({"min_p": 0.49, "temperature": 0.9}, {1, 3, 4, 5}),
        ({"temperature": 1e-5}, {1, 3, 4, 5}),
    ],
    ids=str,
)
def test_a_cut_through_a_tie_keeps_the_lower_tokens(device, filters, kept):
    assert drawn(device, np.log([1, 2, 1, 2, 2, 2]), **filters) == kept


def test_top_k_among_weights_that_nearly_tie(device, rng):
    order = rng.permutation(1000)
    assert drawn(device, order * -1e-5, top_k=5) == set(np.flatnonzero(order < 5))


@pytest.mark.parametrize(("repetition", "presence", "frequency"), [(1.7, 0, 0), (1, 1, 0), (1, 0, 0.6), (0.7, -1, 0.4)])
def test_biases_then_penalties(device, rng, normal, repetition, presence, frequency):
    logits, history = normal(200, 6), rng.integers(0, 6, (200, 8))  # 3 tokens of prompt, then 5 of answer
    logits[::2] -= 4  # the repetition penalty goes by the sign
    biased, amounts = rng.integers(0, 6, (200, 2)), normal(200, 2)
    adjusted = logits.astype(float)
    for row, seen, tokens, values in zip(adjusted, history, biased, amounts, strict=True):
        for token, value in zip(tokens, values, strict=True):
            row[token] += value
        for token in set(seen):
            row[token] *= repetition if row[token] < 0 else 1 / repetition
        for token, count in Counter(seen[3:]).items():
            row[token] -= presence + frequency * count
    at = np.arange(200)
    runs = {"history_start": 8 * at, "answer_start": 8 * at + 3, "history_stop": 8 * at + 8}
    runs |= {"bias_start": 2 * at, "bias_stop": 2 * at + 2}
    penalties = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    biases = zip(biased.flat, amounts.flat, strict=True)
    tokens = draw(device, logits, None, history.ravel(), biases, temperature=0, **runs, **penalties)
    assert tokens == adjusted.argmax(axis=1).tolist()


def test_a_bias_can_forbid_a_token(device):
    assert drawn(device, [0, 9, 0], biases=[(1, -np.inf)], bias_stop=1) == {0, 2}


def test_masks(device):
    allowed = [{0, 15, 16, 31, 32, 63, 64, 69}, {7, 40}]
    for mask, tokens in enumerate(allowed):
        assert drawn(device, np.zeros(70), allowed=allowed, mask=mask) == tokens
    assert draw(device, -np.arange(70), 3, allowed=allowed[::-1], mask=[0, 1, -1], temperature=0) == [7, 0, 0]
    assert drawn(device, -np.arange(70) * 100, allowed=allowed, mask=1, top_k=2) == {7}


def test_mask_bits_past_the_vocabulary_allow_nothing(device):
    assert drawn(device, np.full(70, -9), allowed=[range(69, 96)], mask=0) == {69}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_an_answer_gives_no_token_and_harms_no_other(device, temperature):
    logits = np.zeros((6, 70))
    logits[:, 5] = 100
    logits[0, 0], logits[1, 69], logits[2, 30], logits[3] = np.nan, np.nan, np.inf, -np.inf
    rule = {"mask": [-1, -1, -1, -1, 0, -1], "temperature": temperature, "top_p": 0.9, "logprobs": 2}
    assert draw(device, logits, allowed=[()], **rule) == [*[NO_TOKEN] * 5, 5]


@pytest.mark.parametrize(("vocab", "count"), [(70, 0), (70, 1), (70, 20), (5, 20), (128256, 20)])
@pytest.mark.parametrize("forced", [-1, 2])
def test_logprobs_are_the_models_own(device, normal, vocab, count, forced):
    logits = (normal(vocab) * 3).round(1)  # with ties
    rule = {"temperature": 0.5, "biases": [(3, 5)], "bias_stop": 1, "allowed": [{3}], "mask": 0}
    [tokens], [logprobs] = sample(device, logits, forced=forced, logprobs=count, **rule)
    shown = [3 if forced < 0 else forced, *np.lexsort((np.arange(vocab), -logits))[:count]]
    assert tokens[: len(shown)].tolist() == shown
    expected = logits[shown] - np.log(np.exp(logits.astype(float)).sum())
    # The total has a block's 64 roundings and those of its weights; then come a logarithm and two differences.
    assert_within(logprobs[: len(shown)], expected, (64 + 4 + np.ptp(logits) + 4 * np.abs(expected)) * ROUNDING)


def test_a_rows_bits_depend_on_no_other_row_and_no_thread(one_and_three_threads, normal):
    logits, rule = normal(9, 1000), {"top_k": 300, "top_p": 0.9, "logprobs": ops.MAX_LOGPROBS}
    one, three = one_and_three_threads
    alone = zip(*(sample(one, row, key=key, **rule) for key, row in enumerate(logits)), strict=True)
    for together, rows in zip(sample(three, logits, key=range(9), **rule), alone, strict=True):
        assert_same_bits(together, np.vstack(rows))
