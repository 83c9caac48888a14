from ringmill.serve import Engine
from support.disk import entries
from support.models import random_tokens


def test_list_and_clear(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("RINGMILL_CACHE", str(tmp_path))
    assert "holds nothing" in command("ringmill", "cache").stdout
    with Engine(tiny(), weights="q8", kv_disk="1MiB") as engine:
        engine.generate(random_tokens(70), max_tokens=1)
    (theirs := tmp_path / "kv" / "notes.ringmill").write_text("mine")
    listed = command("ringmill", "cache").stdout
    assert "q8" in listed and "2 KV pages" in listed
    assert command("ringmill", "cache", "clear", "kv").returncode == 0
    assert "q8" in (listed := command("ringmill", "cache", "list").stdout) and "KV pages" not in listed
    assert command("ringmill", "cache", "clear").returncode == 0
    assert entries(tmp_path) == [theirs]
    assert "list or clear" in command("ringmill", "cache", "purge").stderr
    assert "is off" in command("ringmill", "cache", "--cache", "off").stderr
