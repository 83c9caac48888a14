"""Describes what the installed ringmill promises its users, as they reach it. Nothing here may import an internal.

That is the Python names that the user docs show, the flags in --help, the fields in /openapi.json, replies and metrics.

To pin a release, check it out, install it, run this from the repository's root, and commit the new folder:

    PYTHONPATH=tests .venv/bin/python -m release.surface

A pinned folder is a promise to that release's users, so it is never edited or made again.
"""

import inspect
import io
import json
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir, redirect_stdout, suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import typer
from prometheus_client.parser import text_string_to_metric_families

import ringmill.serve
from ringmill import ops
from ringmill.device import open_device
from support.server import HELLO, events, serving
from support.tiny import write_tiny

HERE = Path(__file__).parent
BENCH = "ringmill.scripts.bench"
SMALL = "--threads", 1, "--kv-memory", "4MiB"
JSON_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
CODES = {"object", "role", "finish_reason", "type", "code", "param", "status"}  # clients branch on their values

# The Python names that the user docs show. The pinned files list others too, which were exported but never promised.
# A name leaves this table only with an upgrade step in CHANGELOG.md, as `serve.Piece` did.
_ANSWER = "index text reasoning token_ids logprobs prompt_logprobs cached_tokens finish_reason stop_string timings"
_NAMES = {
    "serve": "Engine",
    "serve.Engine": "__enter__ __exit__ close generate stream logits embed chat stream_chat chat_prompt",
    "serve.Delta": _ANSWER,
    "serve.Result": _ANSWER,
    "serve.ChatDelta": f"{_ANSWER} tool_calls",
    "serve.Reply": f"{_ANSWER} tool_calls message",
    "serve.ToolCall": "index id name arguments",
    "serve.Logprob": "token logprob top",
    "serve.Timings": """e2e_ms e2e_tsu device_ms device_tsu dispatch_ms readback_ms host_ms draft_ms disk_ms other_ms
        max_gap_ms collective_ms zero_dispatch_speedup queue_ms ttft_ms prefill_tps draft_tokens draft_acceptance
        tokens_per_step""",
    "ops": "matmul reshuffle embedding_backward reduce broadcast add subtract multiply divide sqrt exp",
    "device": "open_device RingmillError",
    "device.Device": "__enter__ __exit__ close tensor empty capture compile",
    "device.Device.capture()": "ops outputs",
    "device.Device.compile()": "replay",
    "device.Tensor": "shape shard_spec numpy permute __getitem__",
    "device.ShardSpec": "shard_shape",
}
DOCUMENTED = {owner: names.split() for owner, names in _NAMES.items()}


def python():
    """A parameter list for each documented function and method, and a word for each attribute."""
    with open_device("cpu", 1) as opened:
        workload = opened.capture(ops.exp, opened.empty((1, 4)))
        made = {"device.Device.capture()": workload, "device.Device.compile()": opened.compile(workload)}
        owners = {owner: made.get(owner) or attrgetter(owner)(ringmill) for owner in DOCUMENTED}
    return {f"{owner}.{name}": _describe(owners[owner], name) for owner, names in DOCUMENTED.items() for name in names}


def _describe(owner, name):
    """Fields and properties both count as attributes, because a reader cannot tell them apart."""
    if name in getattr(owner, "__dataclass_fields__", ()):
        return "attribute"
    if not hasattr(owner, name):
        return "gone"
    if name.startswith("__"):
        return "protocol"
    value = getattr(owner, name)
    return _parameters(value, takes_self=inspect.isclass(owner)) if callable(value) else "attribute"


def _parameters(function, takes_self):
    """As Python spells them, except that *args and **keywords lose their names, which no caller can use."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[takes_self:]
    except ValueError:  # an exception with the built-in constructor
        return ["*args"]
    words = []
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY and not {"*", "*args"} & {*words}:
            words.append("*")
        word = p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        words.append({p.VAR_POSITIONAL: "*args", p.VAR_KEYWORD: "**keywords"}.get(p.kind, word))
    if count := sum(p.kind is p.POSITIONAL_ONLY for p in parameters):
        words.insert(count, "/")
    return words


def commands():
    """Arguments go by position, because their names show only in the help."""
    scripts = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]["scripts"]
    found = {name: ["console script"] for name in scripts}
    for name in scripts:
        _add_command(found, name, _parser(run, name))
    for module in pkgutil.iter_modules(find_spec(BENCH).submodule_search_locations, f"{BENCH}."):
        if '__name__ == "__main__"' in Path(find_spec(module.name).origin).read_text():
            _add_command(found, f"python -m {module.name}", _parser(runpy.run_module, module.name, run_name="__main__"))
    return found


def _parser(start, *arguments, **keywords):
    """Starts a command, and stops it as soon as it has declared its flags."""
    with patch.object(typer.main, "get_command", side_effect=SystemExit) as stopped, suppress(SystemExit):
        start(*arguments, **keywords)
    return typer.main.get_command(*stopped.call_args.args)


def _add_command(found, name, command):
    found.setdefault(name, [])
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        default = p.default[0] if p.nargs == -1 and p.default and len(p.default) == 1 else p.default  # one, or more
        facts = ["required" if p.required else f"default {json.dumps(default, default=str)}"]
        facts += ["switch" if getattr(p, "is_flag", False) else "value"]
        facts += ["repeats"] * (p.multiple or p.nargs == -1) + [f"env {p.envvar}"] * bool(p.envvar)
        for spelling in [f"<{arguments.index(p) + 1}>"] if p in arguments else [*p.opts, *p.secondary_opts]:
            found[f"{name}: {spelling}"] = facts
    for word, inner in getattr(command, "commands", {}).items():
        _add_command(found, f"{name} {word}", inner)


def run(name, *arguments):
    """What a console script prints. It runs in this process, which is quicker."""
    [script] = entry_points(group="console_scripts", name=name)
    with patch.object(sys, "argv", [name, *map(str, arguments)]), redirect_stdout(io.StringIO()) as out:
        try:
            status = script.load()()
        except SystemExit as ended:
            status = ended.code
    assert not status, status
    return out.getvalue()


def http(model, scratch):
    # On numpy a profile skips measuring the machine, which is slow. Drafts would make some timings come and go.
    with serving(model, profile=scratch / "served", device="numpy", speculate=0) as client:
        return {"requests": _requests(client), "replies": _replies(client), "metrics": _metrics(client)}


def _requests(client):
    document, found = client.http.get("/openapi.json").json(), {}

    def alternatives(schema):
        if "$ref" in schema:
            return alternatives(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
        return [leaf for each in inner for leaf in alternatives(each)] or [schema]

    def walk(path, schemas, required=False):
        leaves = [leaf for schema in schemas for leaf in alternatives(schema)]
        facts = {leaf.get("type", "any") for leaf in leaves} | ({"required"} if required else set())
        facts |= {f"={leaf['const']}" for leaf in leaves if "const" in leaf}
        facts |= {f"={value}" for leaf in leaves for value in leaf.get("enum", ())}
        facts |= {f"default {json.dumps(s['default'])}" for s in schemas if s.get("default") is not None}
        found[path] = sorted(facts)
        objects = [leaf for leaf in leaves if "properties" in leaf]
        for name in sorted({name for leaf in objects for name in leaf["properties"]}):
            inner = [leaf["properties"][name] for leaf in objects if name in leaf["properties"]]
            walk(f"{path}.{name}", inner, all(name in leaf.get("required", ()) for leaf in objects))
        if items := [leaf["items"] for leaf in leaves if leaf.get("items")]:
            walk(f"{path}[]", items)

    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            name = f"{method.upper()} {re.sub(r'{.*?}', '{}', route)}"
            found[name] = []
            if body := operation.get("requestBody"):
                walk(f"{name}: $", [body["content"]["application/json"]["schema"]], body.get("required"))
    return found


def json_paths(value, path="$", found=None):
    """The types seen at each path. A null says only that the field is there."""
    found = {} if found is None else found
    facts = set() if value is None else {JSON_TYPES[type(value)]}
    if isinstance(value, str) and path.rpartition(".")[2] in CODES:
        facts.add(f"={value}")
    found[path] = sorted({*found.get(path, ()), *facts})
    if isinstance(value, dict):
        keyed_by_token = path.endswith(".logprobs.top_logprobs[]")
        for key, inner in value.items():
            json_paths(inner, f"{path}.{'*' if keyed_by_token else key}", found)
    for inner in value if isinstance(value, list) else ():
        json_paths(inner, f"{path}[]", found)
    return found


def _replies(client):
    found = {}

    def ask(request, case="", **body):
        method, route = request.split()
        response = client.http.request(method, route.format(client.model), json=body or None)
        name, kind = f"{request} {case}".strip(), response.headers["content-type"].partition(";")[0]
        found[name] = [str(response.status_code), kind]
        if method != "HEAD" and route != "/openapi.json" and kind in ("application/json", "text/event-stream"):
            for each in events(response.text) if kind == "text/event-stream" else [response.json()]:
                json_paths(each, f"{name}: $", found)

    complete, chat = "POST /v1/completions", "POST /v1/chat/completions"
    short = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    function = {"name": "f", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    tool = {"type": "function", "function": function}
    for case, mode in {"whole": {}, "streamed": {"stream": True, "stream_options": {"include_usage": True}}}.items():
        ask(complete, case, prompt="Hello", logprobs=2, **short, **mode)
        ask(chat, case, messages=HELLO, logprobs=True, top_logprobs=2, **short, **mode)
        ask(chat, f"{case} call", messages=HELLO, tools=[tool], tool_choice=tool, temperature=0, **mode)
    ask(complete, "bad value", prompt="Hello", n=0)
    ask(complete, "too long", prompt=[5] * 100_000)
    ask(complete, "other model", prompt="Hello", model="other")
    ask(chat, "bad type", messages=HELLO, max_tokens="9")
    ask("GET /no/such/route")
    ask("POST /tokenize", prompt="Hello", return_token_strs=True)
    ask("POST /detokenize", tokens=[5, 6])
    for route in ("/tokenizer_info", "/v1/models", "/v1/models/{}", "/health", "/", "/docs", "/openapi.json"):
        ask(f"GET {route}")
    ask("HEAD /health")
    ask("GET /metrics")
    ask("POST /start_profile")
    client.post(prompt="Hello", **short)
    ask("POST /stop_profile")
    return found


def _metrics(client):
    found = {}
    for family in text_string_to_metric_families(client.http.get("/metrics").text):
        if not family.name.endswith("_created"):  # the client library adds these, and the environment can stop it
            labels = {pair for sample in family.samples for pair in sample.labels.items()}
            facts = {name if name in ("model_name", "le") else f"{name}={value}" for name, value in labels}
            found[family.name + "_total" * (family.type == "counter")] = [family.type, *sorted(facts)]
    return found


def _dumps(surface):
    """One line for each entry, so that the file can be read and searched."""
    sections = (
        f'"{name}": {{\n' + ",\n".join(f"  {json.dumps(key)}: {json.dumps(v)}" for key, v in entries.items()) + "\n}"
        for name, entries in surface.items()
    )
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main():
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=HERE, text=True).strip()
    folder = HERE / commit
    if folder.exists():
        sys.exit(f"{folder} is pinned already")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # relative names keep local paths out of the files
        model = write_tiny("tiny-mixtral", "mixtral")
        surface = {"python": python(), "commands": commands(), **http(model, Path(scratch))}
        case = "--users", 2, "--prompt-tokens", 4, "--new-tokens", 4
        line = run("decode-bench", model, *SMALL, *case, "--json", "--profile", "profile")
        shutil.copytree("profile", folder / "profile")
    (folder / "surface.json").write_text(_dumps(surface))
    (folder / "decode-bench.json").write_text(line)
    print(f"pinned {folder}")


if __name__ == "__main__":
    main()
