"""The SigLIP towers against transformers, from safetensors and from mmproj files."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from ringmill.device import RingmillError, open_device
from ringmill.device.arrays import BFLOAT16
from ringmill.device.store.digests import Digests
from ringmill.models.sources.hub import resolve
from ringmill.models.sources.source import open_source
from ringmill.models.vision.find import find_vision
from ringmill.models.vision.picture import read_picture
from ringmill.models.vision.processing import Tile
from support.gguf_files import setting, write_gguf
from support.gguf_siglip import write_mmproj
from support.logits import logits, relative_errors
from support.pictures import noise, word_picture
from support.tiny import write_tiny
from support.vision import SMOLVLM, encode, reference_vision_model, write_vision_model

FAMILIES = ("idefics3", "gemma3")
FLOAT32_ERROR, EIGHT_BIT_ERROR = 2e-5, 4e-2  # of a row, relative to its length


@pytest.fixture(scope="module")
def device():
    return open_device("cpu", threads=1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_vision_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="module")
def text_files(folders, tmp_path_factory):
    files = {}
    for family, text_type in zip(FAMILIES, ("llama", "gemma3_text"), strict=True):
        folder = write_tiny(tmp_path_factory.mktemp(text_type), text_type)
        shutil.copy(folders[family] / "tokenizer.json", folder)
        files[family] = write_gguf(folder, folder / "text.gguf", change=setting({"general.name": "Tiny Chat"}))
    return files


@pytest.fixture
def model(text_files, tmp_path):
    return shutil.copy(text_files["idefics3"], tmp_path / "tiny-chat-Q4_K_M.gguf")


def last_tile(vision, data=None):
    picture = read_picture(data or noise(40, 30))
    tiles = [part for part in vision.processor.layout(picture.width, picture.height) if isinstance(part, Tile)]
    return tiles[-1], vision.processor.patches(picture)[-1]


def expected_rows(folder, tile, patches):
    side = round((patches.shape[1] / 3) ** 0.5)
    pixels = patches.reshape(tile.rows, tile.columns, 3, side, side).transpose(2, 0, 3, 1, 4)
    pixels, model = torch.tensor(pixels.reshape(1, 3, tile.rows * side, -1)), reference_vision_model(folder)
    with torch.no_grad():
        rows = model.get_image_features(pixels if model.config.model_type == "gemma3" else pixels[None]).pooler_output
    return rows[0].numpy()


def error(path, folder, device, weights="exact", data=None):
    vision = find_vision(open_source(path))
    assert vision.problem is None
    tile, patches = last_tile(vision, data)
    rows, expected = encode(vision.load(device, weights), device, tile, patches), expected_rows(folder, tile, patches)
    return (np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tile_matches_transformers(folders, device, family):
    assert error(folders[family], folders[family], device) < FLOAT32_ERROR


@pytest.mark.parametrize("family", FAMILIES)
def test_fewer_bits_give_the_tower_eight(folders, device, family):
    vision = find_vision(open_source(folders[family]))
    assert vision.weight_bytes(device, "q4") == vision.weight_bytes(device, "q8") < vision.weight_bytes(device, "exact")
    assert FLOAT32_ERROR < error(folders[family], folders[family], device, "q4") < EIGHT_BIT_ERROR


def test_an_odd_number_of_patches_and_pixels_left_over(tmp_path, device):
    """As in SmolVLM 2.2B, whose 384 pixels make 27 patches of 14."""
    folder = write_vision_model(tmp_path, image_size=55, patch_size=2, scale_factor=3)
    assert error(folder, folder, device) < FLOAT32_ERROR


@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_model_matches_transformers(folders, family):
    tokens = list(range(5, 45))
    with torch.no_grad():
        expected = reference_vision_model(folders[family])(torch.tensor([tokens])).logits[0].numpy()
    assert relative_errors(logits(folders[family], tokens), expected).max() < 1e-2  # the cache holds fp16


def test_who_sees_both_ways(folders):
    assert [find_vision(open_source(folders[family])).two_way(1) for family in FAMILIES] == [False, True]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_mmproj_file(folders, text_files, tmp_path, device, family, swapped):
    shutil.copy(text_files[family], tmp_path / "m-Q8_0.gguf")
    write_mmproj(folders[family], tmp_path / "mmproj-model-f32.gguf", swapped=swapped)
    assert error(tmp_path / "m-Q8_0.gguf", folders[family], device) < FLOAT32_ERROR
    visions = [find_vision(open_source(path)) for path in (tmp_path / "m-Q8_0.gguf", folders[family])]
    assert len({(each.token, each.processor) for each in visions}) == 1


@pytest.mark.parametrize(("via", "format"), [(BFLOAT16, "bfloat16"), (np.float16, "float16")])
def test_fp16_weights_go_back_to_bf16_only_if_they_were(folders, model, device, via, format):
    write_mmproj(folders["idefics3"], model.with_name("mmproj.gguf"), stored=lambda w: w.astype(via).astype(np.float16))
    tower = find_vision(open_source(model)).load(device, "exact")
    assert tower.layers[0].qkv.matrices[0].values.format.name == format


@pytest.mark.parametrize(
    ("name", "keys", "other", "problem"),
    [
        ("mmproj-tiny-chat-F16.gguf", {"general.name": "Base"}, "other-F16.gguf", None),
        ("mmproj-F16.gguf", {"general.name": "Tiny-Chat"}, "other-F16.gguf", None),
        ("mmproj-F16.gguf", {}, "tiny-chat-Q8_0.gguf", None),
        ("mmproj-F16.gguf", {}, "other-F16.gguf", "may belong to other-F16.gguf"),
        ("mmproj-F16.gguf", {"general.name": "Base"}, "notes.txt", "may belong to Base"),
        ("mmproj-tiny-code-F16.gguf", {}, "notes.txt", "has no mmproj file beside it"),
        ("mmproj-F16.gguf", {"clip.projector_type": "pixtral"}, "notes.txt", '"pixtral"; this model takes idefics3'),
        ("mmproj-F16.gguf", {"clip.vision.projection_dim": 96}, "notes.txt", "projection_dim is 96"),
        ("mmproj-F16.gguf", {"clip.vision.projector.scale_factor": 4}, "notes.txt", "whole tokens of 4"),
    ],
)
def test_only_the_models_own_mmproj_file_is_taken(folders, model, name, keys, other, problem):
    write_mmproj(folders["idefics3"], model.with_name(name), keys)
    model.with_name(other).touch()
    found = find_vision(open_source(model)).problem
    assert problem in found if problem else found is None


def test_a_damaged_mmproj_file_is_named_or_passed_over(folders, model, device):
    model.with_name("mmproj-Q8_0.gguf").write_bytes(b"GGUF")
    vision = find_vision(open_source(model))
    assert "mmproj-Q8_0.gguf (4 bytes) is cut off" in vision.problem and vision.weight_bytes(device, "exact") == 0
    whole = write_mmproj(folders["idefics3"], model.with_name("whole")).read_bytes()
    model.with_name("whole").unlink()
    model.with_name("mmproj-Q8_0.gguf").write_bytes(whole[:-1000])
    assert "it ends before" in find_vision(open_source(model)).problem
    model.with_name("mmproj-F32.gguf").write_bytes(whole)
    assert find_vision(open_source(model)).problem is None


def test_a_model_for_text_has_no_vision(tmp_path):
    folder = write_tiny(tmp_path)
    assert (
        find_vision(open_source(folder)) is None
        and find_vision(open_source(write_gguf(folder, folder / "m.gguf"))) is None
    )


def test_without_the_processors_files_only_pictures_are_refused(folders, tmp_path):
    folder = shutil.copytree(folders["gemma3"], tmp_path / "copy", ignore=shutil.ignore_patterns("*processor*"))
    assert "has no preprocessor_config.json" in find_vision(open_source(folder)).problem
    assert logits(folder, [5, 6]).shape[0] == 2


def test_a_file_that_changed_since_the_load_is_refused(folders, tmp_path, device):
    folder = shutil.copytree(folders["idefics3"], tmp_path / "copy")
    vision, digests = find_vision(open_source(folder)), Digests(None)
    first = vision.identity(digests)
    assert first == find_vision(open_source(folders["idefics3"])).identity(digests)
    tensors = load_file(folder / "model.safetensors")
    save_file({name: -values for name, values in tensors.items()}, tmp_path / "new")
    os.replace(tmp_path / "new", folder / "model.safetensors")
    with pytest.raises(RingmillError, match=r"model\.safetensors has changed since"):
        vision.load(device, "exact")
    assert find_vision(open_source(folder)).identity(digests) != first


@pytest.mark.full
def test_trained_smolvlm(device):
    folder = resolve(SMOLVLM)
    assert error(folder, folder, device, data=word_picture("ringmill")) < EIGHT_BIT_ERROR
