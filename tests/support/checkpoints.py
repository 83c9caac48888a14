"""Copies of a model with other tensors, and more keys in its config."""

import json
import shutil

from safetensors.torch import save_file


def save(original, folder, tensors, **keys):
    shutil.copytree(original, folder)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    return folder
