"""What `ringmill fit` makes of a config or a header is what a load of the whole model plans."""

import json
from contextlib import ExitStack

import pytest

from ringmill.device import open_device
from ringmill.device.perf.mock import Hardware
from ringmill.models.sources.gguf import preview
from ringmill.models.sources.hub import resolve_header
from ringmill.models.sources.outline import outline_of
from ringmill.models.sources.source import open_source
from ringmill.serve import Engine
from ringmill.serve.loading import fit
from ringmill.serve.loading.load import survey_model
from ringmill.serve.loading.memory import NoRoom
from ringmill.serve.loading.settings import Settings
from ringmill.serve.sizes import format_size
from support.encoders import tiny_encoder
from support.gguf_files import WIDTHS, write_gguf
from support.hub import REPO, files_of, local_hub
from support.tiny import tiny_config, write_tiny

LONG = {"max_position_embeddings": 1 << 16}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "hardware_for", lambda *_, **__: Hardware(2e10, 1e12, 1e9, 0))
    monkeypatch.setattr(preview, "_FIRST_BYTES", 1024)
    with local_hub(tmp_path, monkeypatch, {}) as server:
        server.serves_ranges = True
        yield server


def choices(model, scratch, **settings):
    with ExitStack() as files, open_device("cpu", 1) as device:
        source = open_source(resolve_header(model, None, scratch))
        outline = outline_of(source, source.config(), files)
        return [*fit.choices(Settings(model, device="cpu", threads=1, **settings), outline, device)]


def rows(output):
    return {tuple(line.split()[:2]): line for line in output.splitlines() if line.split()[1:2] in (["f16"], ["q8"])}


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_next", "gemma3_text"])
def test_a_config_gives_the_plan_of_the_whole_model(hub, tmp_path, family):
    """In fp16, whose size does not depend on the values."""
    hub.files = files_of(write_tiny(tmp_path / "model", family, "float16", **LONG))
    found = choices(REPO, tmp_path, memory="3MiB")
    assert hub.sent == ["config.json"] and len(found) == 10
    for choice in found:
        card = survey_model(choice.settings, None, False)
        assert (choice.plan.memory.weights, choice.plan.capacity.context) == (card.weight_bytes, card.context)
        assert card.context < LONG["max_position_embeddings"]


def test_bf16_is_judged_as_a_load_judges_it(hub, tmp_path):
    hub.files = files_of(write_tiny(tmp_path / "model", hidden_size=384, intermediate_size=512))
    exact = choices(REPO, tmp_path)[0]
    assert exact.weight_bytes == pytest.approx(survey_model(exact.settings, None, False).weight_bytes, rel=0.01)


def test_experts_go_to_disk_and_models_are_refused_as_in_a_load(hub, tmp_path):
    hub.files = files_of(write_tiny(tmp_path / "model", "mixtral", "float16", intermediate_size=1024))
    exact = choices(REPO, tmp_path, memory="3MiB", cache=tmp_path / "packed")[0]
    with Engine(**vars(exact.settings)) as engine:
        assert exact.plan.expert_memory and exact.plan.expert_memory == engine.model.expert_memory
        assert exact.plan.capacity == engine.model.capacity
    exact = choices(REPO, tmp_path, memory="3MiB", cache="off")[0]
    with pytest.raises(NoRoom) as refused:
        Engine(**vars(exact.settings))
    assert (exact.plan, exact.refusal) == (None, str(refused.value))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gguf_header_gives_the_figures_of_a_load(command, hub, tmp_path, family):
    folder = write_tiny(tmp_path / "model", family, **WIDTHS | LONG | {"intermediate_size": 1024})
    path = write_gguf(folder, tmp_path / "m-Q8_0.gguf", lambda name: "Q4_0" if "attn_q" in name else "Q8_0")
    hub.files = {path.name: path.read_bytes()}
    done = command("ringmill", "fit", f"{REPO}:Q8_0", "--memory", "4MiB")
    assert not hub.sent and hub.served < path.stat().st_size / 8
    assert [*rows(done.stdout)] == [("exact", "f16"), ("exact", "q8")]
    for (_, kv_cache), row in rows(done.stdout).items():
        with Engine(path, memory="4MiB", kv_cache=kv_cache, threads=1) as engine:
            assert format_size(engine.model.card.weight_bytes) in row and f" {engine.model.capacity.context:,} " in row
    hub.serves_ranges = False
    assert "`ringmill pull` it" in command("ringmill", "fit", f"{REPO}:Q8_0").stderr


def test_the_speed_follows_the_bytes_that_a_token_reads(command, hub):
    """270 million weights of 2 bytes each, at 20 GB/s."""
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "dtype": "float16", "model_type": "llama"}
    hub.files = {"config.json": json.dumps(tiny_config() | shape), "model.safetensors": "never fetched"}
    table = rows(command("ringmill", "fit", REPO, "--memory", "1TiB").stdout)
    assert float(table["exact", "f16"].split()[-1]) == pytest.approx(2e10 / 550e6, rel=0.1)
    assert float(table["q4", "f16"].split()[-1]) > 2.5 * float(table["exact", "f16"].split()[-1])
    done = command("ringmill", "fit", REPO, "--memory", "1MiB")
    assert done.returncode == 1 and "does not fit: weights take" in done.stderr
    assert "holds no model" in command("ringmill", "list").stdout


@pytest.mark.parametrize(("stated", "width"), [({}, 4), ({"torch_dtype": "float16"}, 2)])
def test_a_config_with_no_dtype_means_fp32(hub, tmp_path, stated, width):
    config = tiny_config(hidden_size=1024, intermediate_size=16384, **stated)
    hub.files = {"config.json": json.dumps(config), "model.safetensors": "never fetched"}
    assert choices(REPO, tmp_path)[0].weight_bytes == pytest.approx(width * 2 * 3 * 1024 * 16384, rel=0.03)


def test_quantised_safetensors_must_be_pulled_first(command, hub):
    config = tiny_config(quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    hub.files = {"config.json": json.dumps(config), "model.safetensors": "never fetched"}
    assert "`ringmill pull` it first" in command("ringmill", "fit", REPO).stderr


def test_an_encoder_has_a_size_and_no_kv_cache(command, hub, tmp_path):
    hub.files = files_of(tiny_encoder(tmp_path / "model"))
    said = command("ringmill", "fit", REPO).stdout
    assert hub.sent == ["config.json"] and "It is an encoder" in said and "q4" not in said
    card = survey_model(Settings(REPO, weights="q8", threads=1), None, False)
    assert f"q8 {format_size(card.weight_bytes)} yes" in " ".join(said.split())
