"""No field that could change an answer is ignored, on any route."""

import ast
from pathlib import Path

import anthropic
import openai
import pytest
from transformers import GenerationConfig

from ringmill.serve.errors import RequestError
from ringmill.serve.protocols.anthropic import request as messages
from ringmill.serve.protocols.body import MAX_FIELDS
from ringmill.serve.protocols.openai.chat import ChatRequest
from ringmill.serve.protocols.openai.completions import CompletionRequest
from ringmill.serve.protocols.openai.embeddings import EmbeddingRequest
from ringmill.serve.protocols.openai.messages import ContentPart, Function, Message
from ringmill.serve.protocols.responses import items, tools
from ringmill.serve.protocols.responses import request as responses
from support.server import HELLO, refusal

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
ROUTES = {
    "/v1/completions": {"prompt": "Hello"},
    CHAT: {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}
every_route = pytest.mark.parametrize("route", ROUTES)

ASKING = {
    # llama-server
    "mirostat": 2, "typical_p": 0.5, "dry_multiplier": 0.8, "xtc_probability": 0.5, "dynatemp_range": 0.5,
    "top_n_sigma": 1, "adaptive_target": 0.3, "samplers": ["top_k"], "min_keep": 5, "n_probs": 3, "n_cmpl": 2,
    "t_max_predict_ms": 1, "lora": [{"id": 0, "scale": 1}], "repeat_last_n": 8, "reasoning_budget_tokens": 0,
    # vLLM
    "vllm_xargs": {"a": 1}, "repetition_detection": {"max_pattern_size": 2}, "logprob_token_ids": [5],
    # Ollama
    "format": "json", "options": {"temperature": 0}, "tfs_z": 0.5, "images": ["AAAA"], "template": "{{ .Prompt }}",
    # TGI
    "parameters": {"max_new_tokens": 3}, "truncate": 1, "watermark": True, "adapter_id": "a", "return_full_text": True,
    # transformers
    "num_beams": 4, "no_repeat_ngram_size": 2, "max_length": 9, "generation_config": '{"num_beams": 2}',
    # llama-cpp-python and SGLang
    "mirostat_mode": 2, "regex": "a+", "ebnf": 'root ::= "a"', "stop_regex": "a+",
    # an SDK's keyword, sent as it is
    "extra_body": {"top_k": 1},
}  # fmt: skip
IDLE = {
    "mirostat": 0, "mirostat_tau": 3.0, "mirostat_eta": 0.2, "typical_p": 1.0, "dry_multiplier": 0.0, "dry_base": 2,
    "dry_allowed_length": 2, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["\n"], "xtc_probability": 0,
    "xtc_threshold": 0.1, "dynatemp_range": 0, "dynatemp_exponent": 1, "top_n_sigma": -1, "min_keep": 0, "n_probs": 0,
    "samplers": "edskypmxt", "repeat_penalty": 1.0, "repeat_last_n": 64, "n_predict": -1, "n_keep": 4, "lora": [],
    "cache_prompt": True, "id_slot": -1, "timings_per_token": True, "reasoning_format": "auto", "return_progress": True,
    "request_id": "a", "include_reasoning": True, "stream_interval": 2, "vllm_xargs": {}, "logprobs": None,
    "keep_alive": "5m", "format": "", "options": {"num_ctx": 4096, "num_thread": 2, "mirostat": 0}, "raw": False,
    "do_sample": True, "num_beams": 1, "use_cache": True, "pad_token_id": 0, "bos_token_id": 1, "temprature": None,
    "client_metadata": {"a": "b"}, "prompt_cache_key": "a", "speed": "fast", "type": "response.create",
    "structured_outputs": {"structural_tag": None}, "logit_bias": [], "tfs": 1,
}  # fmt: skip


def answer(server, route, **fields):
    response = server.post(route, **ROUTES[route] | {"seed": 1, "ignore_eos": True} | fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    return (
        [item["content"] for item in reply["output"]]
        if "output" in reply
        else reply.get("choices", reply.get("content"))
    )


def problem(server, route, **fields):
    response = server.post(route, **ROUTES.get(route, {"input": "Hello"}) | fields)
    assert response.status_code == 400, fields
    return response.json()["error"]["message"]


@every_route
def test_another_servers_name_gives_the_same_answer_as_ours(server, route):
    for length in "n_predict", "num_predict", "max_new_tokens", "max_output_tokens":
        assert answer(server, route, **{length: 3}) == answer(server, route, max_tokens=3)
    plain = answer(server, route, max_tokens=40)
    stops = [*"abcdefghijklmnopqrstuvwxyz"]
    for theirs, ours in [
        ({"repeat_penalty": 3}, {"repetition_penalty": 3}),
        ({"repeat_penalty": 3, "repetition_penalty": 3, "repeat_last_n": -1}, {"repetition_penalty": 3}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"stop_strings": stops}, {"stop": stops}),
        ({"stop_sequences": stops, "min_new_tokens": 20}, {"stop": stops, "min_tokens": 20}),
    ]:
        assert answer(server, route, max_tokens=40, **theirs) == answer(server, route, max_tokens=40, **ours) != plain
    assert answer(server, route, max_tokens=40, repeat_penalty=3, repeat_last_n=0) == plain


def test_a_length_of_minus_one_is_no_limit(server):
    assert server.complete([5] * 480, n_predict=-1, ignore_eos=True).usage.total_tokens == 512


@every_route
def test_a_bad_or_contradictory_value_is_blamed_on_the_name_that_was_sent(server, route):
    assert problem(server, route, repeat_penalty=0).startswith("repeat_penalty is 0;")
    assert problem(server, route, n_predict="3").startswith("n_predict is '3';")
    assert problem(server, route, n_predict=3, max_tokens=8).startswith("n_predict is 3, but max_tokens is 8")
    assert "repeat_last_n" in problem(server, route, repeat_penalty=1.1, repeat_last_n=64)


@every_route
def test_a_field_that_another_server_would_obey_is_refused_by_name(server, route):
    for name, value in ASKING.items():
        assert problem(server, route, **{name: value}).startswith(name)


@every_route
def test_fields_that_ask_for_nothing_change_nothing(server, route):
    assert answer(server, route, max_tokens=8, **IDLE) == answer(server, route, max_tokens=8)


@pytest.mark.parametrize(
    ("route", "fields", "way_out"),
    [
        (CHAT, {"think": False}, "use reasoning_effort"),
        (CHAT, {"reasoning": {"effort": "none"}}, "use reasoning_effort"),
        (CHAT, {"system": "Be brief."}, "use messages"),
        (CHAT, {"format": "json"}, "use response_format"),
        (CHAT, {"options": {"temperature": 0}}, "give temperature at the top of the body"),
        (CHAT, {"response_format": {"type": "json_object", "value": {"type": "object"}}}, "leave it out"),
        ("/v1/responses", {"reasoning_effort": "none"}, "use reasoning"),
        ("/v1/responses", {"system": "Be brief."}, "use instructions"),
        ("/v1/messages", {"reasoning_effort": "none"}, "use thinking"),
        ("/v1/messages", {"logprobs": True}, "leave it out"),
        ("/v1/completions", {"thinking_token_budget": 5}, "leave it out"),
    ],
)
def test_a_refusal_points_to_this_routes_field(server, route, fields, way_out):
    assert problem(server, route, **fields).endswith(way_out)


@every_route
def test_a_slip_is_refused_with_the_right_spelling(server, route):
    slips = {"temprature": "temperature", "tempertaure": "temperature", "Temperature": "temperature", "topP": "top_p"}
    slips |= {"max_token": "max_tokens", "max-tokens": "max_tokens", "sead": "seed", "stops": "stop", "N": "n"}
    slips |= {"repetiton_penality": "repetition_penalty", "n_predcit": "n_predict", "mirostatt": "mirostat"}
    for slip, right in slips.items():
        assert problem(server, route, max_tokens=1, **{slip: 0}) == f"{slip} is not a field; did you mean {right}?"


@pytest.mark.parametrize(
    ("fields", "path", "way_out"),
    [
        ({"stream_options": {"include_usge": True}}, "stream_options.include_usge", "include_usage?"),
        ({"structured_outputs": {"regx": "a"}}, "structured_outputs.regx", "regex?"),
        ({"structured_outputs": {"ebnf": "a"}}, "structured_outputs.ebnf", "regex, choice, grammar"),
        ({"tools": [{"function": {"name": "f", "paramters": {}}}]}, "tools[0].function.paramters", "parameters?"),
        ({"messages": [*HELLO, {"role": "assistant", "toolCalls": []}]}, "messages[1].toolCalls", "tool_calls?"),
    ],
)
def test_a_slip_inside_an_object_is_named_by_its_path(server, fields, path, way_out):
    error = refusal(server.post(CHAT, **ROUTES[CHAT] | fields))
    assert error["message"].startswith(path) and error["message"].endswith(way_out) and [error["param"]] == [*fields]


def test_llama_servers_ways_to_tokenise_are_refused(server):
    for name, value in {"parse_special": False, "add_special": False, "with_pieces": True}.items():
        assert refusal(server.post("/tokenize", prompt="a", **{name: value}))["param"] == name
    assert server.post("/tokenize", prompt="a", parse_special=True, with_pieces=False).status_code == 200


def test_a_message_that_asks_to_be_continued_is_not_closed_silently(server):
    messages = [*HELLO, {"role": "assistant", "content": "The", "prefix": True}]
    assert problem(server, CHAT, messages=messages).startswith("messages[1].prefix")


def test_embeddings(server):
    for name, value in {"embd_normalize": -1, "use_activation": False, "truncate": 5, "embed_dtype": "float16"}.items():
        assert problem(server, EMBEDDINGS, **{name: value}).startswith(name)
    assert problem(server, EMBEDDINGS, dimension=8).endswith("did you mean dimensions?")
    idle = {"embd_normalize": 2, "truncate": True, "keep_alive": 0, "temperature": 0, "options": {"seed": 1}}
    assert (
        server.post(EMBEDDINGS, input="a", **idle).json()["data"] == server.post(EMBEDDINGS, input="a").json()["data"]
    )


def test_the_search_for_slips_is_bounded(server):
    def post(names):
        return server.post(CHAT, messages=[HELLO[0] | {name: 1} for name in names], max_tokens=1)

    assert "unknown fields" in refusal(post(f"x{number}" for number in range(3 * MAX_FIELDS)))["message"]
    assert refusal(post(["x"] * 3 * MAX_FIELDS))["code"] == "context_length_exceeded"


def test_each_of_transformers_settings_is_read_or_refused_unless_it_cannot_change_an_answer():
    inert = ("cache", "assistant", "compile", "lookbehind", "matching", "lookup", "speculation", "mtp", "batching")
    inert += ("memory", "prefill", "version", "_from", "_commit", "return_dict", "early_stopping", "renormalize")
    inert += ("remove_invalid", "pad_token", "bos_token", "decoder_start")

    def meaning(**fields):
        try:
            return CompletionRequest(prompt="a", **fields).sampling(None)
        except (RequestError, ValueError):
            return None

    ignored = [name for name in vars(GenerationConfig()) if meaning(**{name: 7}) == meaning()]
    assert "use_cache" in ignored and [name for name in ignored if not any(word in name for word in inert)] == []


@pytest.mark.parametrize(
    ("kind", "sdk", "files"),
    [
        (CompletionRequest, openai, "completion_create_params.py"),
        (EmbeddingRequest, openai, "embedding_create_params.py"),
        (ChatRequest, openai, "chat/completion_create_params.py"),
        (Message, openai, "chat/chat_completion*message*.py"),
        (ContentPart, openai, "chat/chat_completion_content_part_text_param.py"),
        (Function, openai, "shared_params/function_definition.py"),
        (responses.ResponseRequest, openai, "responses/response_create_params.py"),
        (items.Item, openai, "responses/response_[fcro]*_param.py"),
        (tools.Tool, openai, "responses/*tool_param.py"),
        (responses.Reasoning, openai, "shared_params/reasoning.py"),
        (messages.MessageRequest, anthropic, "beta/message_create_params.py"),
        (messages.ContentBlock, anthropic, "beta/beta_*_block_param.py"),
        (messages.ClientTool, anthropic, "beta/beta_tool_param.py"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_no_field_of_the_sdks_is_taken_for_a_slip(kind, sdk, files):
    trees = [ast.parse(path.read_text()) for path in (Path(sdk.__file__).parent / "types").glob(files)]
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    classes = [node for node in classes if "Params" in node.name] or classes
    names = {field.target.id for node in classes for field in node.body if isinstance(field, ast.AnnAssign)}
    assert names
    for name in names - {*kind.model_fields, *kind.UNSUPPORTED}:
        kind.model_construct(**{name: 1}).check_supported()
