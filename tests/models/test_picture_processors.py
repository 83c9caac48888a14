"""Each family's pixels and prompt, against transformers' own processors."""

import io
import json

import numpy as np
import pytest
import tokenizers
import transformers
from PIL import Image

from ringmill.device import RingmillError
from ringmill.models.sources.source import Folder
from ringmill.models.vision.picture import read_picture
from ringmill.models.vision.processing import Tile, read_processor
from ringmill.models.vision.qwen_processor import QwenProcessor
from support.pictures import noise

SIZES = [(1, 1), (1, 5000), (5000, 1), (2, 399), (3, 3), (64, 64), (65, 64), (640, 480), (333, 777), (1001, 17)]
SIZES += np.random.default_rng(0).integers(1, 400, (20, 2)).tolist()

TILED = {"scale_factor": 2, "vision_config": {"image_size": 32, "patch_size": 8}}
TILES = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}}
QWEN = {"size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}, "patch_size": 16}
GEMMA3 = {"mm_tokens_per_image": 4, "vision_config": {"image_size": 56, "patch_size": 14}}
# The model's type, its classes' names, its config.json, the picture's settings and the prompt's.
CASES = {
    "idefics3": ("idefics3", "Idefics3", "Idefics3", TILED, TILES, {"image_seq_len": 4}),
    "unsplit": ("idefics3", "Idefics3", "Idefics3", TILED, TILES | {"do_image_splitting": False}, {"image_seq_len": 4}),
    "smolvlm": ("smolvlm", "SmolVLM", "SmolVLM", TILED, TILES | {"resample": 2}, {"image_seq_len": 4}),
    "qwen": ("qwen3_5", "Qwen2VL", "Qwen3VL", {}, QWEN, {}),
    "gemma3": ("gemma3", "Gemma3", "Gemma3", GEMMA3, {"size": {"height": 56, "width": 56}}, {"image_seq_length": 4}),
    "gemma4": ("gemma4", "Gemma4", "Gemma4", {}, {"max_soft_tokens": 70}, {}),
}
SPECIAL = {
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
}


def ours(folder, case, settings, nested=False):
    model_type, _, _, config, _, prompt = CASES[case]
    documents = {"config": config, "processor_config": prompt | ({"image_processor": settings} if nested else {})}
    for name, values in (documents | ({} if nested else {"preprocessor_config": settings})).items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return read_processor(model_type, Folder(folder).document)


def their_processor(case, images, monkeypatch):
    """With no parts for video or sound, which need other libraries."""
    monkeypatch.setattr(transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=SPECIAL.get(case, {}))
    absent = {"smolvlm": ["video_processor"], "gemma4": ["video_processor", "feature_extractor"]}.get(case, [])
    make = getattr(transformers, f"{CASES[case][2]}Processor")
    return make(image_processor=images, tokenizer=tokenizer, **dict.fromkeys(absent), **CASES[case][5])


def their_patches(case, made, tile, patch):
    values = np.asarray(made["pixel_values"])
    if case == "qwen":
        assert np.asarray(made["image_grid_thw"]).tolist() == [[1, tile.rows, tile.columns]]
        values = values.reshape(*tile.grid, 2, 2, 3, 2, -1)[..., 0, :].transpose(0, 2, 1, 3, 4, 5)
    elif case == "gemma4":
        count = tile.rows * tile.columns
        assert np.asarray(made["image_position_ids"])[0].max(axis=0).tolist() == [tile.columns - 1, tile.rows - 1]
        values = values[0, :count].reshape(count, patch, patch, 3).transpose(0, 3, 1, 2)
    else:
        values = values.reshape(-1, 3, tile.rows, patch, tile.columns, patch).transpose(0, 2, 4, 1, 3, 5)
    return values.reshape(-1, tile.rows * tile.columns, 3 * patch * patch)


@pytest.mark.parametrize("case", CASES)
def test_pixels_and_prompts_are_those_of_the_models_own_processor(case, tmp_path, monkeypatch):
    images = getattr(transformers, f"{CASES[case][1]}ImageProcessorPil")(**CASES[case][4])
    theirs = their_processor(case, images, monkeypatch)
    processor = ours(tmp_path, case, json.loads(images.to_json_string()), nested=case in ("smolvlm", "gemma4"))
    assert processor.placeholder == theirs.image_token
    for width, height in SIZES:
        data = noise(width, height)
        image, options = Image.open(io.BytesIO(data)), {"return_row_col_info": True} if CASES[case][3] is TILED else {}
        try:
            made = images([image], **options)
        except ValueError:
            assert case == "qwen"
            with pytest.raises(RingmillError, match="200 times the other"):
                processor.layout(width, height)
            continue
        layout = processor.layout(width, height)
        text = "".join(processor.token_text * part.tokens if isinstance(part, Tile) else part for part in layout)
        assert text == theirs.replace_image_token(made, 0), (width, height)
        tile = next(part for part in layout if isinstance(part, Tile))
        assert tile.tokens == tile.grid[0] * tile.grid[1] <= processor.most_tokens
        patches = np.stack(processor.patches(read_picture(data)))
        assert patches.dtype == np.float32
        assert np.array_equal(patches, their_patches(case, made, tile, processor.patch)), (width, height)


def test_a_phones_photo_is_bounded_for_qwen():
    processor = QwenProcessor(16, 2)
    assert (processor.most_tokens, processor.most_patches) == (2304, 9216)
    assert processor.layout(4032, 3024) == [Tile(82, 110, 2255, (41, 55))]
    assert processor.layout(1920, 1200) == [Tile(76, 120, 2280, (38, 60))]


@pytest.mark.parametrize(("least", "most"), [(1, 4), (16, 16), (64, 100), (64, 16384), (4000, 16384)])
def test_no_shape_passes_qwens_bound(least, most):
    processor = QwenProcessor(16, 2, least * 1024, most * 1024)
    for height in (1, 2, 7, 31, 100, 163, 1000):
        for width in np.linspace(1, 200, 100) * height:
            assert processor.layout(int(width), height)[0].tokens <= processor.most_tokens


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gemma3", "do_pan_and_scan", True),
        ("gemma3", "size", {"height": 56, "width": 70}),
        ("gemma4", "max_soft_tokens", 100_000),
        ("gemma4", "image_std", [1, 0, 1]),
        ("qwen", "do_center_crop", True),
        ("qwen", "do_resize", False),
        ("qwen", "merge_size", 4),
        ("qwen", "size", {"height": 64, "width": 64}),
        ("idefics3", "resample", 9),
        ("idefics3", "image_processor_type", "CLIPImageProcessor"),
        ("idefics3", "max_image_size", {"longest_edge": 64}),
    ],
)
def test_a_setting_that_would_change_the_pixels_is_refused_by_name(case, key, value, tmp_path):
    with pytest.raises(RingmillError, match=rf"preprocessor_config\.json: {key}"):
        ours(tmp_path, case, CASES[case][4] | {"do_normalize": True, key: value})


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(RingmillError, match=r"preprocessor_config\.json is missing"):
        read_processor("gemma3", Folder(tmp_path).document)
