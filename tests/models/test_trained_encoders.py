"""Trained encoders against transformers."""

from functools import cache

import numpy as np
import pytest
import transformers

from ringmill.models.sources.hub import resolve
from ringmill.models.sources.source import open_source
from ringmill.serve.text.tokenizer import Tokenizer
from support.encoders import (
    GRANITE_30M,
    HARD_TEXTS,
    MINILM,
    MS_MARCO,
    MULTILINGUAL,
    check_ids,
    pair_of,
    reference_hidden,
    reference_logit,
)
from support.encoding import cosine, hidden_states
from support.llama_cpp import convert, needs_llama_cpp

pytestmark = pytest.mark.full

QUERY = "How do bees make honey?"
PASSAGES = [
    "Bees gather nectar, and fan it in the comb until it thickens into honey.",
    "Honey keeps for years because it holds so little water.",
    "Die Bienen sammeln Nektar und machen daraus Honig.",
    "A tide is the rise and fall of the sea, caused by the moon. " * 8,
    *HARD_TEXTS[:3],
]
tokenizer_of = cache(Tokenizer)  # the multilingual one takes seconds


def check_embeddings(model, folder, mode, weights="exact", least=0.9999):
    tokenizer, pooling = tokenizer_of(model), open_source(model).pooling()
    ids = [tokenizer.encode(text) for text in (QUERY, *PASSAGES)]
    ours = [*map(pooling.vector, hidden_states(model, ids, device="cpu", weights=weights))]
    theirs = [each[0] if mode == "cls" else each.mean(0) for each in (reference_hidden(folder, own) for own in ids)]
    assert min(map(cosine, ours, theirs)) >= least
    return [np.argsort([cosine(each[0], other) for other in each[1:]]).tolist() for each in (ours, theirs)]


@pytest.mark.parametrize(
    ("name", "mode", "longest"),
    [(MINILM, "mean", 256), (GRANITE_30M, "cls", 512), pytest.param(MULTILINGUAL, "mean", 128, marks=pytest.mark.long)],
)
def test_embeddings(name, mode, longest):
    folder = resolve(name)
    check_ids(tokenizer_of(folder), transformers.AutoTokenizer.from_pretrained(folder))
    ours, theirs = check_embeddings(folder, folder, mode)
    assert ours == theirs
    assert open_source(folder).pooling().max_tokens == longest
    check_embeddings(folder, folder, mode, "bf16")
    check_embeddings(folder, folder, mode, "q8", 0.999)


def test_scores():
    tokenizer, pooling = Tokenizer(folder := resolve(MS_MARCO)), open_source(folder).pooling()
    expected = transformers.AutoTokenizer.from_pretrained(folder)([QUERY] * len(PASSAGES), PASSAGES)
    theirs = [reference_logit(folder, *each) for each in zip(expected.input_ids, expected.token_type_ids, strict=True)]
    ids, types = zip(*(pair_of(tokenizer, QUERY, passage) for passage in PASSAGES), strict=True)
    ours = [pooling.vector(hidden)[0] for hidden in hidden_states(folder, ids, types, device="cpu")]
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert np.argsort(ours).tolist() == np.argsort(theirs).tolist()


@needs_llama_cpp
@pytest.mark.long
@pytest.mark.parametrize(("name", "mode"), [(MINILM, "mean"), (GRANITE_30M, "cls")])
def test_files_from_llama_cpps_converter(tmp_path, name, mode):
    path = convert(folder := resolve(name), tmp_path / "model.gguf")
    check_ids(tokenizer_of(path), transformers.AutoTokenizer.from_pretrained(folder))
    check_embeddings(path, folder, mode)
