"""Runs llama.cpp's own converter, from the checkout that LLAMA_CPP names."""

import os
import subprocess
import sys

import pytest

needs_llama_cpp = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="set LLAMA_CPP to a checkout of llama.cpp")
# The tiny vocabulary is not one that the converter knows by its hash. It also reads config.json as it is written,
# since transformers' defaults would give every Nemotron experts.
CONVERT = """
import json, runpy, sys
from conversion.base import ModelBase, TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
if "nemotron" in open(f"{sys.argv[1]}/config.json").read():
    ModelBase.load_hparams = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_text()))
if "gemma4" in open(f"{sys.argv[1]}/config.json").read():
    from conversion.gemma import Gemma4Model
    Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(folder, path, *flags):
    root = os.environ["LLAMA_CPP"]
    command = [sys.executable, "-B", "-c", CONVERT, folder, "--outfile", path, "--outtype", "f32", *flags]
    subprocess.run(command, cwd=root, env=os.environ | {"PYTHONPATH": f"{root}/gguf-py"}, check=True)
    return path
