"""Pictures in prompts: their ids, their order through every reshaping, and the ways to give one."""

import base64
import io
import re

import pytest
import transformers
from PIL import Image

from ringmill.models.sources.hub import resolve
from ringmill.models.sources.source import open_source
from ringmill.models.vision.find import find_vision
from ringmill.serve.chat import pictures
from ringmill.serve.chat.conversation import Chat, Conversation
from ringmill.serve.chat.template import ChatTemplate
from ringmill.serve.errors import RequestError
from ringmill.serve.text.chat_text import encode_prompt
from ringmill.serve.text.tokenizer import Tokenizer
from support.pictures import data_url, noise
from support.vision import SMOLVLM, write_vision_model

TILE_TOKENS = 25
FILES = [noise(30 + 9 * seed, 30, seed) for seed in range(5)]
A, B, C, D, E = ({"type": "image_url", "image_url": {"url": data_url(file)}} for file in FILES)


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


TURNS = [
    user(A, text(" One "), text("two\n"), B, C, text("\nthree")),
    {"role": "assistant", "content": [D, text("Seen.")]},
    user(text("And"), E),
]
CALLS = [{"id": id, "function": {"name": "look", "arguments": "{}"}} for id in "xy"]
AGENT = [
    {"role": "system", "content": [text("a"), A]},
    user(text("b"), B),
    {"role": "assistant", "content": "Looking.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "y", "content": [text("d"), D]},
    {"role": "tool", "tool_call_id": "x", "content": [text("c"), C]},
    user(text("e"), E),
]


def template(picture="<start_of_image>", before="", takes_parts="true"):
    """As Gemma 3's does, it trims each text. It leaves out the pictures of a message that it takes no parts from."""
    return (
        "{% for m in messages %}" + before + "<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text | trim }}{% elif " + takes_parts + " %}" + picture + "{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )


def rejecting(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("sees"), "gemma3")


def planned(folder, messages, source=None, **options):
    """The ids and the plan."""
    tokenizer = Tokenizer(folder)
    chat = Chat(ChatTemplate(folder, tokenizer, source), tokenizer, None, find_vision(open_source(folder)))
    plan = chat.plan(Conversation(messages, **options), None)
    return [id for part in encode_prompt(tokenizer, plan.prompt, False) for id in part], plan


def their_ids(processor):
    turns = [m | {"content": [part if "text" in part else {"type": "image"} for part in m["content"]]} for m in TURNS]
    prompt = processor.apply_chat_template(turns, add_generation_prompt=True)
    images = [Image.open(io.BytesIO(file)) for file in FILES]
    return list(processor(text=prompt, images=[images], add_special_tokens=False)["input_ids"][0])


def test_ids_are_those_of_gemmas_processor(folder):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    pixels = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Gemma3Processor(pixels, tokenizer, chat_template=template(), image_seq_length=TILE_TOKENS)
    ids, plan = planned(folder, TURNS, template())
    assert ids == their_ids(processor) and [picture.data for picture in plan.pictures] == FILES


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(SMOLVLM, marks=pytest.mark.full),
        pytest.param("ibm-granite/granite-docling-258M", marks=pytest.mark.long),
    ],
)
def test_ids_are_those_of_a_trained_models_processor(model):
    folder = resolve(model)
    assert planned(folder, TURNS)[0] == their_ids(transformers.AutoProcessor.from_pretrained(folder))
    spelled = "<image><fake_token_around_image><row_1_col_1><global-img>"
    ids, tokenizer = planned(folder, [user(text(spelled))])[0], Tokenizer(folder)
    assert not set(ids) & set(tokenizer.encode(spelled, special=False)) & tokenizer.added.keys()


@pytest.mark.parametrize(
    "source",
    [
        template("(<start_of_image>)"),
        template("(<start_of_image>)", takes_parts="m.role == 'user'"),
        template("(<start_of_image>)", rejecting("m.role == 'system' and m.content is not string")),
        template("(<start_of_image>)", rejecting("m.role != ['user', 'assistant'][loop.index0 % 2]")),
        "{% for m in messages %}{{ m.role + m.content }}{% endfor %}",
    ],
)
def test_each_picture_stays_beside_its_text(folder, source):
    _, plan = planned(folder, AGENT, source)
    frame = r"\(" * ("start_of_image" in source)
    assert re.findall(rf"(\w){frame}\n\n<start_of_image>(?:<image_soft_token>)+<end", plan.prompt) == list("abcde")
    assert [picture.data for picture in plan.pictures] == FILES


def test_a_picture_that_the_template_drops_is_refused(folder):
    source = "{% for m in messages %}{{ m.content.split('|')[-1] }}{% endfor %}"
    with pytest.raises(RequestError, match="leaves picture 1 of 2 out"):
        planned(folder, [user(A, text("|"), B)], source)


def test_text_that_spells_a_placeholder_stays_text(folder):
    tokens = ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
    ids, _ = planned(folder, [user(text("".join(tokens)), A, text("".join(tokens)))])
    assert [ids.count(Tokenizer(folder).token_id(token)) for token in tokens] == [1, TILE_TOKENS, 1]


def test_a_picture_is_read_as_people_give_it(folder, tmp_path):
    file = next(file for seed in range(3) if len(file := noise(20, 20 + seed)) % 3)
    (path := tmp_path / "picture").write_bytes(file)
    spellings = base64.encodebytes(file).replace(b"\n", b"\r\n"), base64.urlsafe_b64encode(file).rstrip(b"=")
    parts = [{"type": "image_url", "image_url": f"data:image/jpeg;base64,{each.decode()}"} for each in spellings]
    parts += [{"type": "image", "image": each} for each in (file, path, Image.open(path))]
    *same, from_pil = planned(folder, [user(*parts)])[1].pictures
    assert [picture.data for picture in same] == [file] * 4
    assert from_pil.rgb().tobytes() == Image.open(path).tobytes()
    for given, problem in (str(path), "inline only"), (tmp_path / "absent", "cannot be read"):
        with pytest.raises(RequestError, match=problem):
            planned(folder, [user({"type": "image", "image": given})])


def test_too_many_are_refused(folder, monkeypatch):
    with pytest.raises(RequestError, match="501 pictures; this server takes 500"):  # before any is read
        planned(folder, [user({"type": "image", "image": b""})] * 501)
    monkeypatch.setattr(pictures, "MAX_PICTURE_TOKENS", 60)
    with pytest.raises(RequestError, match="first 3 pictures make 75 tokens; this server takes 60"):
        planned(folder, TURNS)
