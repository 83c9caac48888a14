"""What `serve` makes of its arguments and of a config file, with no model loaded."""

import sys
from types import SimpleNamespace

import pytest

from ringmill.device import RingmillError
from ringmill.scripts.command import parser
from ringmill.scripts.environment import read_environment
from ringmill.scripts.several import loads_models
from ringmill.serve.loading.settings import DEFAULT_MODEL

CHAT = '[chat]\nmodel = "./chat"\n'


@pytest.fixture
def parse(tmp_path, monkeypatch):
    got = SimpleNamespace()

    @loads_models
    def serve(models, flags, keys):
        got.models, got.flags, got.keys = models, flags, keys

    def run(*words, config=None, **variables):
        if config is not None:
            (tmp_path / "team.toml").write_bytes(config if isinstance(config, bytes) else config.encode())
            words = *words, "--config", str(tmp_path / "team.toml")
        for name, value in variables.items():
            monkeypatch.setenv(f"RINGMILL_{name}", value)
        monkeypatch.setattr(sys, "argv", ["ringmill", "serve", *words])
        read_environment(command := parser(serve))
        command([*words], standalone_mode=False)
        return got

    return run


def test_a_table_wins_over_the_flags_and_the_environment_and_they_over_the_top(parse):
    top = "max-users = 1\nmax_context = 10\nspeculate = 1\nmax-queue = 5\nport = 1\nidle-seconds = 9\n"
    config = f"{top}{CHAT}max_users = 3\nmax-context = 30\n['./other']\nmodel = 'x'\nserved-model-name = 'alias'"
    got = parse("--max-users", "64", "--port", "8000", config=config, MAX_CONTEXT="20", MODEL="unused")
    assert [(s.max_users, s.max_context, s.speculate, s.max_queue, names) for s, names, _ in got.models] == [
        (3, 30, 1, 5, ["chat"]),
        (64, 20, 1, 5, ["./other", "alias"]),
    ]
    assert (got.flags.port, got.flags.idle_seconds) == (8000, 9)


def test_paths_start_from_the_file_and_other_values_stay(parse, tmp_path):
    (tmp_path / "models/near").mkdir(parents=True)
    config = """profile = "out"
        ["models/near"]
        draft = "small.gguf"
        chat-template = "t.jinja"
        lora = {tuned = "adapters/a"}
        cache = "cache"
        ["owner/name:Q4_K_M"]
        draft = "self"
        chat-template = "{{ messages }}"
        cache = "off"
    """
    got = parse(config=config)
    near, far = ((s.model, s.draft, s.chat_template, s.cache) for s, *_ in got.models)
    assert near == tuple(str(tmp_path / name) for name in ("models/near", "small.gguf", "t.jinja", "cache"))
    assert far == ("owner/name:Q4_K_M", "self", "{{ messages }}", "off")
    assert got.models[0].settings.adapters() == {"tuned": tmp_path / "adapters/a"}
    assert got.flags.profile == tmp_path / "out"


def test_a_file_from_notepad(parse, tmp_path):
    got = parse(config="\ufeffport = 1\n[api_key]\n'José' = 'a'\n[chat]\nmodel = 'm'\n".replace("\n", "\r\n"))
    assert (got.flags.port, got.keys, got.models[0].settings.model) == (1, {"José": "a"}, str(tmp_path / "m"))


def test_keys_from_flags_are_numbered_and_join_the_tables(parse):
    got = parse("--api-key", "b", "--api-key", "c", config=f'[api-key]\nada = "a"\n{CHAT}')
    assert got.keys == {"ada": "a", "key1": "b", "key2": "c"}


def test_with_no_model_named_it_is_the_default(parse):
    assert [each.settings.model for each in parse().models] == [DEFAULT_MODEL]


def test_a_variable_is_one_key_or_one_model(parse):
    got = parse(API_KEY="open sesame", MODEL="my models/chat")
    assert got.keys == {"key1": "open sesame"} and [each.settings.model for each in got.models] == ["my models/chat"]


@pytest.mark.parametrize(
    ("config", "line", "said"),
    [
        (f"{CHAT}max-contxt = 1", 3, "did you mean max-context?"),
        (f"# port = 1\nprot = 1\n{CHAT}", 2, "did you mean port?"),
        (f'{CHAT}max-users = "8"', 3, "max-users is '8'; it must be a whole number"),
        (f"{CHAT}threads = true", 3, "a whole number"),
        (f"{CHAT}threads = 0", 3, "from 1 to"),
        (f'{CHAT}weights = "q8"\n[b]\nmodel = "b"\nweights = "q9"', 6, "choose one of"),
        (f'{CHAT}device = "gpu"', 3, "no device 'gpu'"),
        (f'{CHAT}lora = [\n"a=b",\n1,\n]', 3, "a list of texts"),
        ("port = 70000", 1, "at most 65535"),
        ('log-format = "xml"', 1, "choose one of"),
        ('memory = "lots"', 1, "write a size"),
        ("memory = 8GiB", 1, "needs quotes"),
        ("no-api-key = True", 1, "true or false"),
        (f"```toml\n{CHAT}```", 1, "Markdown"),
        ("port: 1", 1, 'name = "value"'),
        (f"{CHAT}port = 1", 3, "move it above the first table"),
        (f'{CHAT}memory = "1GB"', 3, "for the whole server"),
        (f'{CHAT}api-key = "sesame"', 3, "for the whole server"),
        ('model = "a"', 1, "belongs to one model"),
        (f'{CHAT}[qwen2.5]\nmodel = "a"', 3, '["qwen2.5"]'),
        ('[llama-3.1-0.5b]\nmodel = "a"', 1, '["llama-3.1-0.5b"]'),
        ("[owner/name]", 1, "in quotes"),
        ('[[models]]\nmodel = "a"', 1, "a table with its own name"),
        ('\n[chat]\nweights = "q8"', 2, "names no model"),
        (CHAT * 2, 3, "chat is given twice"),
        (f'{CHAT}model = "b"', 3, "model is given twice"),
        (f"{CHAT}max-users = 1\nmax_users = 2", 4, "given twice"),
        (f'{CHAT}[b]\nmodel = "b"\nserved-model-name = "chat"', 3, "a name of its own"),
        ('[a]\nmodel = "C:\\Users\\ada"', 2, "write a path with /"),
        ('[a]\nmodel = "models\\new"', 2, "a Windows path"),
        ("[a]\nmodel = 'D:/models'", 2, "a Windows path"),
        ("[api-key]\nada = \u201csesame\u201d", 2, "curly quotes"),
        ('[api-key]\nada = "sesame\n', 2, "not TOML"),
        ('[api-key]\nada = """sesame\n\n', 2, "not TOML"),
        ('[api-key]\nada = "sesame"\nben = "sesame"', 3, "ada and ben have the same key"),
        ('[api-key]\nada = ""', 2, "not empty"),
        ('[api-key]\nada = ["sesame"]', 2, "text in quotes"),
        ('[api-key]\nada.l = "sesame"', 2, "needs quotes"),
        ('[api-key]\nada = "sesame"\nhost = "0.0.0.0"', 3, "host is a flag"),
        (f"[api-key]\n{CHAT}", 1, "has no keys"),
        ('[api-keys]\nada = "sesame"', 1, "did you mean [api-key]?"),
        ('api-keys = ["sesame"]', 1, "did you mean api-key?"),
        ('api-key = ["sesame", 1]', 1, "text in quotes"),
        (CHAT.encode("utf-16"), 1, "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_its_line_and_shows_no_key(parse, tmp_path, config, line, said):
    with pytest.raises(RingmillError) as refused:
        parse(config=config)
    message = str(refused.value)
    assert message.startswith(f"{tmp_path / 'team.toml'}, line {line}: ") and said in message
    assert "sesame" not in message and "\n" not in message


@pytest.mark.parametrize(
    ("words", "config", "said"),
    [
        ("a b --served-model-name c", None, "--served-model-name cannot name several"),
        ("a --api-key sesame --api-key sesame", None, "key1 and key2 have the same key"),
        ("a --api-key open sesame", None, "give --api-key again"),
        ("--api-key open sesame", CHAT, "give no MODEL"),
        ("--api-key a", f'[api-key]\nkey1 = "sesame"\n{CHAT}', "rename it"),
        ("", "port = 1", "names no model"),
        ("--config missing.toml", None, "missing.toml cannot be read"),
    ],
)
def test_flags_that_do_not_go_together(parse, words, config, said):
    with pytest.raises(RingmillError) as refused:
        parse(*words.split(), config=config)
    assert said in str(refused.value) and "sesame" not in str(refused.value)
