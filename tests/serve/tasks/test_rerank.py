"""Reranking, against transformers and through Cohere's client."""

import json
import shutil

import cohere
import httpx
import numpy as np
import pytest
import torch
import transformers

from ringmill.ops import PAGE
from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from support.encoders import tiny_encoder
from support.server import refusal, serving
from support.tiny import VOCAB, reference_logits

QUERY, DOCUMENTS = "the sky", ["grass is green", "the sky is blue", "a", "so on, and so on"]
LONG = "the sky is blue. " * 40


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tiny_encoder(tmp_path_factory.mktemp("reranker"), head=True)) as server:
        yield server


def theirs(folder, query=QUERY, documents=DOCUMENTS, **cut):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    types = {"return_token_type_ids": True} if model.config.model_type == "bert" else {}
    with torch.no_grad():
        logits = [model(**tokenizer(query, each, return_tensors="pt", **types, **cut)).logits for each in documents]
    return torch.cat(logits)[:, 0].sigmoid().numpy()


def close(ours, expected):
    return np.abs(np.array(ours) - expected).max() < 1e-4


@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert"])
def test_a_cross_encoder_matches_transformers(tmp_path, family):
    with Engine(folder := tiny_encoder(tmp_path, family, head=True)) as engine:
        scores = engine.rerank(QUERY, DOCUMENTS)
        assert scores.dtype == np.float32 and close(scores, theirs(folder))
        assert engine.rerank(QUERY, []).shape == (0,)


def test_coheres_clients(server):
    expected = theirs(server.model)
    order = np.argsort(-expected).tolist()
    with httpx.Client(trust_env=False) as http:
        reach = {"api_key": "none", "base_url": server.url, "httpx_client": http}
        reply = cohere.ClientV2(**reach).rerank(model=server.model, query=QUERY, documents=DOCUMENTS, top_n=3)
        assert [each.index for each in reply.results] == order[:3]
        assert close([each.relevance_score for each in reply.results], expected[order[:3]])
        objects = [{"text": each, "title": "unread"} for each in DOCUMENTS]
        reply = cohere.Client(**reach).rerank(query=QUERY, documents=objects, return_documents=True)
    assert [each.document.text for each in reply.results] == [DOCUMENTS[index] for index in order]
    pairs = transformers.AutoTokenizer.from_pretrained(server.model)([QUERY] * 4, DOCUMENTS).input_ids
    usage = server.post("/rerank", query=QUERY, documents=DOCUMENTS).json()["usage"]
    assert usage["total_tokens"] == reply.meta.tokens.input_tokens == sum(map(len, pairs))


def test_a_long_pair_is_refused_or_cut(server):
    tokenizer, engine = transformers.AutoTokenizer.from_pretrained(server.model), server.engine
    message = refusal(server.post("/v1/rerank", query=QUERY, documents=["a", LONG]))["message"]
    assert f"documents[1] with the query has {len(tokenizer(QUERY, LONG).input_ids)} tokens" in message
    for query, document in (QUERY, LONG), (LONG, "a"), (LONG, LONG + "a"):
        expected = theirs(server.model, query, [document], truncation=True, max_length=64)
        assert close(engine.rerank(query, [document], truncate_prompt_tokens=-1), expected)
    for most, length in (4096, 64), (5, len(tokenizer(QUERY).input_ids) + 6):
        [result] = server.post("/v2/rerank", query=QUERY, documents=[LONG], max_tokens_per_doc=most).json()["results"]
        expected = theirs(server.model, QUERY, [LONG], truncation="only_second", max_length=length)
        assert close(result["relevance_score"], expected)


def test_refusals(server):
    for name, bad in [
        *(("query", each) for each in ("", LONG, "\ud800")),
        *(("documents", each) for each in ([], [{"title": "a"}], [5], ["\ud800"], ["a"] * 2049)),
        ("top_n", -1),
        ("max_tokens_per_doc", 0),
        ("truncate_prompt_tokens", 4),
        ("instruction", "be strict"),
        ("rank_fields", ["title"]),
    ]:
        assert refusal(server.post("/v1/rerank", **{"query": "a", "documents": ["a"], name: bad}))["param"] == name
    assert "reranker" in refusal(server.post("/v1/embeddings", input="a"))["message"]
    with pytest.raises(RequestError, match="list of texts"):
        server.engine.rerank("a", "one text")


def test_a_decoder_that_judges(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "Qwen3-Reranker-tiny")
    file = json.loads((folder / "tokenizer.json").read_text())
    vocab = {token: id for token, id in file["model"]["vocab"].items() if id < VOCAB - 2}
    file["model"] |= {"vocab": vocab | {"no": VOCAB - 2, "yes": VOCAB - 1}, "merges": file["model"]["merges"][:-2]}
    (folder / "tokenizer.json").write_text(json.dumps(file))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))

    def judged(document, instruction="Given a web search query, retrieve relevant passages that answer the query"):
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
            ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
            f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        no, yes = reference_logits(folder, tokenizer(prompt, add_special_tokens=False).input_ids)[-1, -2:]
        return 1 / (1 + np.exp(no - yes))

    with Engine(folder) as engine:
        request = engine.prepare_rerank(QUERY, DOCUMENTS[:2], {})
        _, second = engine._wait(request)
        assert second.cached_tokens >= 6 * PAGE
        assert np.abs(request.scores() - [*map(judged, DOCUMENTS[:2])]).max() < 2e-3  # keys and values are fp16
        assert abs(engine.rerank(QUERY, ["a"], instruction="Find colours")[0] - judged("a", "Find colours")) < 2e-3
        end = engine.model.tokenizer.token_id("<|im_end|>")
        assert engine.prepare_rerank("<|im_end|>", ["<|im_end|>"], {}).prompt_of(0).count(end) == 2
    with Engine(folder.rename(tmp_path / "chat")) as engine, pytest.raises(RequestError, match="not a reranker"):
        engine.rerank(QUERY, DOCUMENTS)
