"""ONNX Runtime or sentence-transformers, as a worker of the encoders' benchmark."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Embed = Callable[[list[str], int], Array]  # given texts, and how many go in a batch


def sentence_transformers(folder: str, dtype: str, threads: int) -> tuple[Embed, int]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
    return lambda texts, batch: model.encode(texts, batch_size=batch), sum(each.nbytes for each in model.parameters())


def onnx_runtime(folder: str, form: str, threads: int) -> tuple[Embed, int]:
    """For a model that pools by the mean. `form` is float32, int8, or fused: float32 after its own optimiser."""
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer, options = Tokenizer.from_file(f"{folder}/tokenizer.json"), onnxruntime.SessionOptions()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    graph = _graph(Path(folder, "onnx"), form)
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def embed(texts: list[str], batch: int) -> Array:
        tokens = [each.ids for each in tokenizer.encode_batch(texts)]
        order, vectors = np.argsort([len(each) for each in tokens]), []
        for first in range(0, len(texts), batch):
            rows = [tokens[index] for index in order[first : first + batch]]
            mask = np.arange(len(rows[-1])) < np.array([[len(each)] for each in rows])
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate(rows)
            inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
            hidden = session.run(None, {name: inputs[name] for name in names})[0]
            vectors.append((mask[:, None].astype(np.float32) @ hidden)[:, 0])
        return np.concatenate(vectors)[np.argsort(order)]

    return embed, len(graph)


def _graph(folder: Path, form: str) -> bytes:
    if form == "fused":
        from onnxruntime.transformers.optimizer import optimize_model

        return bytes(optimize_model(str(folder / "model.onnx"), "bert", opt_level=0).model.SerializeToString())
    return (folder / ("model_quantized.onnx" if form == "int8" else "model.onnx")).read_bytes()


class Worker:
    def __init__(self, peer: str, folder: str, form: str, threads: str) -> None:
        load = {"onnxruntime": onnx_runtime, "sentence-transformers": sentence_transformers}[peer]
        self._embed, self.weight_bytes = load(folder, form, int(threads))
        self._batch = 1

    def tune(self, texts: list[str]) -> int:
        """Keep the batch size that is fastest on these texts."""
        seconds = {}
        for self._batch in (32, 32, 16, 4, 1):  # the first only warms up
            seconds[self._batch] = self.seconds([texts])
        self._batch = min(seconds, key=seconds.__getitem__)
        return self._batch

    def seconds(self, calls: list[list[str]]) -> float:
        start = time.perf_counter()
        self._results = [self._embed(texts, self._batch) for texts in calls]
        return time.perf_counter() - start

    def vectors(self) -> Any:
        return np.concatenate(self._results).tolist()


if __name__ == "__main__":
    worker = Worker(*sys.argv[1:])
    print(worker.weight_bytes, flush=True)
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
