"""Reads the files that sentence-transformers saves beside a model."""

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ...device import RingmillError
from ..fields import Fields
from .dense import Dense, read_module
from .files import WEIGHTS, read_document, read_json, read_json_value
from .pooling import MODULES, Mode, Pooling
from .safetensors import open_tensors

INPUTS, PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
_WAY_OUT = "remove it, or embed with sentence-transformers"
_MODES: dict[str, Mode] = {"mean": "mean", "lasttoken": "last", "cls": "cls", "max": "max"}
_ACTIVATIONS = {f"torch.nn.modules.activation.{name}": name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU")}
_ACTIVATIONS["torch.nn.modules.linear.Identity"] = "identity"
_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))


def is_module_file(name: str) -> bool:
    return name in (MODULES, INPUTS, PROMPTS) or name.endswith(
        ("_Pooling/config.json", "_Dense/config.json", f"_Dense/{WEIGHTS}")
    )


def read_modules(folder: Path, encoder_width: int | None = None) -> Pooling:
    """A decoder pools as its steps go by, so it takes only the mean or the last token, and no Dense modules."""
    settings, dense = [*folder.glob("*_Pooling/config.json")], list[Path]()
    if os.path.lexists(folder / MODULES):
        pooler, *dense = _module_folders(folder, dense=bool(encoder_width))
        settings = [pooler / "config.json"]
    pooling = Pooling("mean" if encoder_width else "last")
    if settings:
        pooling = _read_pooling(settings[0], [*_MODES] if encoder_width else ["mean", "lasttoken"])
    for path in dense:
        pooling = replace(pooling, dense=(*pooling.dense, _read_dense(path, pooling.width(encoder_width or 0))))
    return _with_prompts(pooling, read_document(folder / PROMPTS))


def longest_input(folder: Path, positions: int) -> int:
    """Newer releases of sentence-transformers keep it with the tokenizer."""
    inputs = read_document(folder / INPUTS)
    tasks = {"transformer_task": ("feature-extraction", "sequence-classification")}
    inputs.allow_values(tasks | {"module_output_name": ("token_embeddings", "scores")}, _WAY_OUT)
    inputs.allow_keys(*tasks, "max_seq_length do_lower_case mod*_name modality_config unpad_inputs", way_out=_WAY_OUT)
    if inputs.given("max_seq_length"):
        return min(inputs.count("max_seq_length"), positions)
    stated = read_document(folder / "tokenizer_config.json").values.get("model_max_length")
    return stated if type(stated) is int and 0 < stated < positions else positions


def _module_folders(folder: Path, dense: bool) -> list[Path]:
    """Of the Pooling module, and of the Dense ones."""
    path = folder / MODULES
    modules = Fields({"modules": read_json_value(path)}, str(path)).items("modules")
    listed = [Fields(module if isinstance(module, dict) else {}, str(path)) for module in modules]
    # A class from any other package is the model's own code, whatever its name.
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", each.text("type")) for each in listed]
    needed = ["Transformer", "Pooling", *["Dense"] * (kinds.count("Dense") if dense else 0)]
    if kinds not in (needed, [*needed, "Normalize"]):
        raise RingmillError(
            f"{path} has the modules {kinds!r:.200}; only Transformer, Pooling and perhaps "
            f"{'Dense and ' * dense}Normalize are supported"
        )
    for each in listed[1 : len(needed)]:
        if (own := PurePosixPath(each.text("path"))).is_absolute() or ".." in own.parts:
            each.refuse("path", "it must be inside the model's folder")
    return [folder / each.text("path") for each in listed[1 : len(needed)]]


def _read_pooling(path: Path, known: list[str]) -> Pooling:
    fields = Fields({"include_prompt": True} | read_json(path), str(path))
    fields.allow_keys("pooling_mode* *embedding_dimension include_prompt", way_out=_WAY_OUT)
    modes = fields.values.get("pooling_mode") or [key for key, on in fields.under("pooling_mode_").values.items() if on]
    modes = [re.sub("_tokens?$", "", str(mode)) for mode in (modes if isinstance(modes, list) else [modes])]
    if len(modes) != 1 or modes[0] not in known:
        raise RingmillError(
            f"{path} pools by {' and '.join(modes) or 'nothing'}; only {', '.join(known[:-1])} and {known[-1]} are "
            "supported"
        )
    return Pooling(_MODES[modes[0]], include_prompt=fields.flag("include_prompt"))


def _read_dense(folder: Path, inputs: int) -> Dense:
    fields = Fields({"bias": True} | read_json(folder / "config.json"), str(folder / "config.json"))
    fields.allow_values({"in_features": (inputs,), **_VECTOR}, "check that it belongs to this model")
    fields.allow_keys("in_features out_features bias activation_function", *_VECTOR, way_out=_WAY_OUT)
    if (activation := _ACTIVATIONS.get(fields.text("activation_function"))) is None:
        fields.refuse("activation_function", "the supported ones are torch's Identity, Tanh, ReLU, GELU and SiLU")
    with ExitStack() as files:
        tensors = open_tensors(folder, files)
        if tensors.keys() != (names := {"linear.weight", *["linear.bias"] * fields.flag("bias")}):
            raise RingmillError(
                f"{folder} has the tensors {sorted(tensors)!r:.200}, but its config.json implies {sorted(names)}; "
                "download the model again"
            )
        return Dense(*read_module(tensors, folder, "linear", fields.count("out_features"), inputs), activation)


def _with_prompts(pooling: Pooling, fields: Fields) -> Pooling:
    fields.allow_values({"model_type": ("SentenceTransformer",)}, "use a model that gives one vector for a text")
    given = Fields(fields.table("prompts") if fields.given("prompts") else {}, fields.where, "prompts.")
    prompts = {name: given.text(name) for name in given.values}
    default = fields.text("default_prompt_name") if fields.given("default_prompt_name") else None
    if default is not None and default not in prompts:
        fields.refuse("default_prompt_name", f"it must be one of the prompts, which are {[*prompts]!r:.200}")
    return replace(pooling, prompts=prompts, default_prompt=default)
