"""The towers that take any grid of patches, Qwen's and Gemma 4's, against transformers."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ringmill.device import RingmillError, open_device
from ringmill.models.sources.source import open_source
from ringmill.models.vision import gemma4_tower, qwen_tower
from ringmill.models.vision.find import find_vision
from ringmill.models.vision.grid_rope import grid_angles
from ringmill.models.vision.picture import read_picture
from ringmill.serve.runner.lane import Lane
from support.gguf_files import setting, write_gguf
from support.llama_cpp import convert, needs_llama_cpp
from support.logits import relative_errors
from support.pictures import noise
from support.tiny import write_tiny
from support.towers import MODELS, Seeing

NAMES = ["qwen3_vl", "qwen3_5", "gemma4_small", "gemma4_large"]
SIZES = [(72, 48), (8, 96), (56, 64), (8, 8), (200, 90)]  # a small tile follows a larger one in its lane
CLOSE = 2e-5  # both sides are float32


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda name: Seeing(tmp_path_factory.mktemp(name), name))


def features(vision, files, device="cpu", weights="exact", processor=None):
    processor, lanes = processor or vision.processor, {}
    with open_device(device) as opened:
        tower = vision.load(opened, weights)
        for picture in map(read_picture, files):
            [tile] = (each for each in processor.layout(picture.width, picture.height) if not isinstance(each, str))
            inputs, bucket = tower.inputs(tile, *processor.patches(picture)), tower.bucket(tile)
            if bucket not in lanes:
                lanes[bucket] = Lane(opened, tower, [opened.tensor(each) for each in inputs], trace=True)
            lanes[bucket].begin(bucket, *inputs)
            while not lanes[bucket].finished:
                lanes[bucket].advance(float("inf"))
            yield lanes[bucket].workload.outputs[0].numpy()[: tile.tokens]


def error(model, path=None, sizes=SIZES[:1], **options):
    files, own = [noise(*size) for size in sizes], find_vision(open_source(model.folder))
    found = features(find_vision(open_source(path)) if path else own, files, processor=own.processor, **options)
    return max(relative_errors(each, model.features(file)).max() for each, file in zip(found, files, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_pictures_of_several_shapes_share_lanes(seeing, name):
    assert error(seeing(name), sizes=SIZES) < CLOSE
    assert error(seeing(name), device="numpy") < CLOSE


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_small"])
def test_a_lane_keeps_nothing_of_the_picture_before(seeing, name):
    files = [noise(40, 56), noise(64, 64), noise(40, 56)]
    first, _, again = features(find_vision(open_source(seeing(name).folder)), files)
    assert np.array_equal(first, again)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_small"])
def test_eight_bit_weights(seeing, name):
    assert CLOSE < error(seeing(name), weights="q8") < 0.15


@pytest.mark.parametrize(("name", "module"), [("qwen3_vl", qwen_tower), ("gemma4_small", gemma4_tower)])
@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        ("grid_angles", lambda rope, first, second: grid_angles(rope, second, first)),
        ("grid_angles", lambda rope, *places: grid_angles(replace(rope, theta=rope.theta * 2), *places)),
        ("token_order", lambda tile, merge: np.arange(tile.rows * tile.columns, dtype=np.int32)),
    ],
    ids=["axes swapped", "another theta", "patches row by row"],
)
def test_a_mistake_would_show(seeing, monkeypatch, name, module, function, wrong):
    monkeypatch.setattr(module, function, wrong)
    assert error(seeing(name)) > 1000 * CLOSE


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "qwen3_vl",
            {"deepstack_visual_indexes": [2, 0], "rope_parameters": {"rope_type": "axial", "rope_theta": 9.0}},
        ),
        ("gemma4_small", {"num_key_value_heads": 1, "rms_norm_eps": 0.1, "standardize": True}),
    ],
)
def test_keys_away_from_their_defaults(tmp_path, name, keys):
    assert error(Seeing(tmp_path, name, **keys)) < CLOSE


def check_gguf(model, name, folder, write_mmproj):
    model_type, keys, _ = MODELS[name]
    text = write_tiny(folder / "text", f"{model_type}_text", **keys)
    for file in model.folder.glob("tokenizer*"):
        shutil.copy(file, text)
    sections = keys.get("rope_parameters", {}).get("mrope_section")

    def change(writer):
        setting({f"{writer.arch}.rope.dimension_sections": sections and [*sections, 0]})(writer)

    path = write_gguf(text, folder / "a.gguf", change=change)
    write_mmproj(folder / "mmproj-a.gguf")
    assert error(model, path) < CLOSE
    own, expected = (find_vision(open_source(each)) for each in (path, model.folder))
    assert own.token == expected.token
    assert replace(own.config, norm_eps=1e-6) == replace(expected.config, pad_token=0)
    assert own.processor.pixels == expected.processor.pixels


@pytest.mark.parametrize("name", NAMES)
def test_an_mmproj_file(seeing, tmp_path, name):
    check_gguf(seeing(name), name, tmp_path, seeing(name).write_mmproj)


@pytest.mark.long
@needs_llama_cpp
@pytest.mark.parametrize("name", NAMES)
def test_an_mmproj_file_from_llama_cpps_converter(seeing, tmp_path, name):
    check_gguf(seeing(name), name, tmp_path, lambda path: convert(seeing(name).folder, path, "--mmproj"))


def test_how_tokens_enter_the_decoder(seeing):
    whole, partial, small, large = (find_vision(open_source(seeing(name).folder)) for name in NAMES)
    assert (whole.axes, whole.deep_layers) == ((0, 1, 2, 0, 1, 2, 0, 0), 2)
    assert (partial.axes, partial.deep_layers) == ((0, 1, 2, 0), 0)
    assert [large.two_way(layer) for layer in range(4)] == [True, False, True, False]
    assert not any(small.two_way(layer) or whole.two_way(layer) for layer in range(4))


@pytest.mark.parametrize(
    ("name", "part", "keys", "words"),
    [
        ("qwen3_vl", "text_config", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved is false"),
        ("qwen3_vl", "text_config", {"rope_parameters": {"mrope_section": [4, 4]}}, r"mrope_section is \[4, 4\]"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [0, 3]}, r"indexes is \[0, 3\]"),
        ("qwen3_vl", "vision_config", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_type is "yarn"'),
        ("gemma4_small", "text_config", {"pad_token_id": 300}, "pad_token_id is 300"),
        ("gemma4_small", "vision_config", {"hidden_activation": "silu"}, 'hidden_activation is "silu"'),
        ("gemma4_small", "vision_config", {"use_clipped_linears": False}, "put_m.* has no place for"),
        ("gemma4_small", "vision_config", {"position_embedding_size": 99}, r"table of shape \[2, 640, 48\]"),
    ],
)
def test_a_tower_that_would_be_wrong_is_refused(seeing, tmp_path, name, part, keys, words):
    path = shutil.copytree(seeing(name).folder, tmp_path / "copy") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {part: config[part] | keys}))
    with pytest.raises(RingmillError, match=words):
        next(features(find_vision(open_source(path.parent)), [noise(8, 8)]))


def test_a_picture_wider_than_the_table_of_positions(tmp_path):
    with pytest.raises(RingmillError, match="has positions for 20 on a side"):
        error(Seeing(tmp_path, "gemma4_large", position_embedding_size=20))
