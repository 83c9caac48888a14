"""docs/team.md: its config file is served, with tiny models in place of its own, and its script runs."""

import re
import tomllib
from pathlib import Path

import pytest

from support.encoders import tiny_encoder
from support.server import command

PAGE = (Path(__file__).parents[2] / "docs/team.md").read_text()
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
CONFIG = tomllib.loads(BLOCKS["toml"])


@pytest.mark.full
def test_the_config_serves_the_script(tiny, tmp_path, monkeypatch, capsys):
    decoder = tiny()
    models = {"chat": decoder, "code": decoder}
    models |= {name: tiny_encoder(tmp_path / name, head=name == "rerank") for name in ("embed", "rerank")}
    stand_ins = {tmp_path / CONFIG[name]["model"]: folder for name, folder in models.items()}
    for stand_in, folder in stand_ins.items():  # a folder beside the file comes before a hub id
        stand_in.parent.mkdir(exist_ok=True)
        stand_in.symlink_to(folder)
    (config := tmp_path / "team.toml").write_text(re.sub(r"max-context = \d+", "max-context = 256", BLOCKS["toml"]))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with command(f"--config={config}", "--host", "127.0.0.1", HF_HUB_OFFLINE="1") as server:
        exec(BLOCKS["python"].replace("http://localhost:8000", server.url), names := {})
        names["server"].close()
        assert names["reply"]["model"] == "chat" and capsys.readouterr().out.strip()
        assert server.http.get("/v1/models").status_code == 401
        for key in CONFIG["api-key"].values():
            listed = server.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).json()["data"]
            assert [(each["id"], each["loaded"]) for each in listed] == [(name, True) for name in models]


def test_the_tools_settings_use_the_files_models_and_keys():
    models = re.findall(r"(?:MODELS?=| model: )(\S+)", PAGE)
    keys = re.findall(r"(?:API_KEY=|apiKey: )(\S+)", PAGE)
    assert set(models) == {name for name, table in CONFIG.items() if isinstance(table, dict)} - {"api-key"}
    assert keys and set(keys) <= set(CONFIG["api-key"].values())
