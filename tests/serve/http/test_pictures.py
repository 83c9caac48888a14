"""Pictures on every protocol, in run-batch and from the command, on a tiny model that can see."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from ringmill.serve import Engine
from support.pictures import data_url, noise, saved
from support.seeing import answers, chat_message, image_block
from support.server import HELLO, RINGMILL, refusal, serving
from support.vision import write_vision_model

FILES = [noise(20, 20, seed) for seed in range(2)]
TOKENS = 5 * 9  # four tiles, and the whole picture
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    with serving(write_vision_model(tmp_path_factory.mktemp("seer")), speculate=0) as client:
        yield client


def from_python(seer, files):
    content = [*({"type": "image", "image": file} for file in files), {"type": "text", "text": "What?"}]
    return seer.engine.chat([{"role": "user", "content": content}], **GREEDY).text


def test_every_protocol_shows_the_model_the_same_pictures(seer):
    expected = from_python(seer, FILES)
    assert expected != from_python(seer, FILES[::-1])
    count = seer.post("/tokenize", messages=[chat_message(FILES, "What?")]).json()["count"]
    assert set(answers(seer, FILES, "What?", 12).values()) == {(expected, count)}
    assert "vision" in seer.post("/api/show", model=seer.model).json()["capabilities"]


def test_pictures_in_results_are_seen_and_counted_and_stay_in_a_stored_conversation(seer):
    url, call = data_url(FILES[0]), {"name": "look", "arguments": "{}"}
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": url}]}
    chat = seer.chat([*HELLO, {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]}, result], **GREEDY)
    assert chat.usage.prompt_tokens_details.image_tokens == TOKENS

    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": url}]}
    items = [*HELLO, {"type": "function_call", "call_id": "a"} | call, output]
    response = seer.sdk.responses.create(model=seer.model, input=items, temperature=0, max_output_tokens=12)
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image_block(FILES[0])]}
    message = seer.post("/v1/messages", messages=[*HELLO, used, {"role": "user", "content": [result]}], **GREEDY).json()
    assert response.output_text == message["content"][0]["text"] == chat.choices[0].message.content

    more = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(FILES[1])}]}]
    later = seer.sdk.responses.create(
        model=seer.model, input=more, previous_response_id=response.id, max_output_tokens=1
    )
    assert later.usage.input_tokens_details.image_tokens == 2 * TOKENS


def test_nothing_that_a_request_names_is_opened(seer, tmp_path):
    (path := tmp_path / "real.png").write_bytes(FILES[0])
    for name in f"{seer.url}/health", path.as_uri(), str(path):
        for route, part in [
            ("/v1/chat/completions", {"type": "image_url", "image_url": {"url": name}}),
            ("/tokenize", {"type": "image_url", "image_url": name}),
            ("/v1/responses", {"type": "input_image", "image_url": name}),
            ("/v1/responses", {"type": "input_image", "file_id": name}),
            ("/v1/messages", {"type": "image", "source": {"type": "url", "url": name}}),
            ("/v1/messages", {"type": "image", "source": {"type": "file", "file_id": name}}),
        ]:
            key = "input" if route == "/v1/responses" else "messages"
            response = seer.post(route, **{key: [{"role": "user", "content": [part]}]})
            assert response.status_code == 400 and "inline only" in response.text
        response = seer.post("/api/generate", model=seer.model, images=[name])
        assert response.status_code == 400 and "inline only" in response.text
    for role in "user", "tool":
        content = [{"type": "image", "image": str(path), "path": str(path)}]
        refusal(seer.post("/v1/chat/completions", messages=[{"role": role, "content": content}]))


@pytest.mark.parametrize(
    "url", [data_url(FILES[0][:-30]), data_url(bytes(1 << 20)), "data:;base64," + "?" * (1 << 20)], ids=len
)
def test_a_bad_picture_gets_a_short_400(seer, url):
    asked = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
    message = refusal(seer.post("/v1/chat/completions", messages=asked))["message"]
    assert "picture 1" in message and len(message) < 400


def test_a_phones_photo_fits_in_a_body(seer):
    photo = saved(Image.fromarray(np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8)), "JPEG")
    assert len(photo) > 7e6
    assert seer.chat([chat_message([photo], "What?")], max_tokens=1).usage.prompt_tokens_details.image_tokens == TOKENS


def test_ollamas_context_does_not_go_on_without_its_pictures(seer):
    fields = {"model": seer.model, "prompt": "What?", "stream": False, "options": {"num_predict": 1}}
    context = seer.post("/api/generate", images=[data_url(FILES[0])], **fields).json()["context"]
    assert "use /api/chat" in seer.post("/api/generate", context=context, **fields).json()["error"]


@pytest.mark.full
def test_the_commands_take_pictures(seer, tmp_path):
    def run(*arguments):
        flags = "--threads", "1", "--kv-memory", "4MiB"
        return subprocess.run([RINGMILL, *arguments, *flags], capture_output=True, check=True, cwd=tmp_path)

    expected = from_python(seer, FILES)
    for name, file in zip("ab", FILES, strict=True):
        (tmp_path / name).write_bytes(file)
    flags = "--prompt", "What?", "--temperature", "0", "--max-tokens", "12"
    done = run("generate", seer.model, "--image", "a", "--image", "b", *flags)
    assert done.stdout.decode() == f"{expected}\n" and b"pictures" in done.stderr

    body = {"messages": [chat_message(FILES, "What?")]} | GREEDY
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    run("run-batch", seer.model, "-i", "in", "-o", "out")
    assert (
        json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"][0]["message"]["content"] == expected
    )


@pytest.mark.long
def test_docling_turns_a_page_into_its_text():
    lines = ["The heron stood in the river for 47 minutes.", "At noon it caught a small trout and flew north."]
    draw = ImageDraw.Draw(page := Image.new("RGB", (1000, 500), "white"))
    draw.text((80, 60), "Field Notes", "black", ImageFont.load_default(44))
    for index, line in enumerate(lines):
        draw.text((80, 170 + 90 * index), line, "black", ImageFont.load_default(28))
    content = [{"type": "image", "image": page}, {"type": "text", "text": "Convert this page to docling."}]
    with Engine("ibm-granite/granite-docling-258M", kv_memory="128MiB", max_context=2048) as engine:
        text = engine.chat([{"role": "user", "content": content}], temperature=0, max_tokens=120).text
    assert all(line in text for line in ["Field Notes", *lines]), text
