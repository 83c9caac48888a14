import re

from transformers import AutoTokenizer

from support.server import HELLO, refusal
from support.tiny import CHAT_TEMPLATE


def test_tokenize_and_detokenize_agree_with_transformers(server, tiny):
    tokenizer, text = AutoTokenizer.from_pretrained(tiny()), " the 猫<|im_end|>"
    ids = tokenizer.encode(text)
    reply = server.post("/tokenize", prompt=text, return_token_strs=True).json()
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 512)
    assert reply["token_strs"][-2:] == ["bytes:\\xab", "<|im_end|>"]
    assert server.post("/detokenize", tokens=ids).json() == {"prompt": text}
    for generating in True, False:
        expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=generating)["input_ids"]
        assert server.post("/tokenize", messages=HELLO, add_generation_prompt=generating).json()["tokens"] == expected


def test_tokenizer_routes_refuse_bad_input(server):
    assert refusal(server.post("/tokenize"))["param"] == "prompt"
    assert refusal(server.post("/tokenize", prompt="\ud800"))["param"] == "prompt"
    assert refusal(server.post("/tokenize", prompt="a" * (4 << 20) + "a"))["param"] == "prompt"
    assert refusal(server.post("/detokenize", tokens=[300]))["param"] == "tokens"


def test_tokenizer_info(server):
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"], info["vocab_size"]) == ("<|im_end|>", CHAT_TEMPLATE, 300)


def test_models(server):
    [card] = server.sdk.models.list().data
    assert (card.id, card.max_model_len) == (server.model, 512)
    assert server.sdk.models.retrieve(server.model).id == server.model
    refusal(server.http.get("/v1/models/other"), 404)


def test_the_openapi_page_needs_no_other_host(server):
    page = server.http.get("/docs").text
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert len(links) >= 3 and "//" not in "".join(links)
    assert {server.http.get(link).status_code for link in links} == {200}


def test_the_openapi_spec_promises_no_422(server):
    spec = server.http.get("/openapi.json").json()
    for route in "/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize":
        assert spec["paths"][route]["post"]["responses"].keys() == {"200", "4XX", "5XX"}


def test_health_answers_head(server):
    assert server.http.head("/health").status_code == 200


def test_every_example_body_works(server):
    schema, tried = server.http.get("/openapi.json").json(), 0
    for path, methods in schema["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            [example] = schema["components"]["schemas"][name]["examples"]
            reply = server.http.post(path, json=example)
            if path.endswith(("/infill", "/rerank")):  # they need models of their own kinds
                assert "this model" in reply.json()["error"]["message"], path
            else:
                assert reply.status_code == 200, path
                tried += 1
    assert tried == 14
