"""OpenVINO GenAI as a benchmark worker. Converted models are kept in ~/.cache/openvino-peer."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

CACHE = Path.home() / ".cache" / "openvino-peer"
FORMATS = {"bf16": ["fp16"], "int8": ["int8"], "int4": ["int4", "--group-size", "32"]}  # "fp16" keeps bf16 weights


def converted(model: str, weights: str) -> Path:
    target = CACHE / f"{Path(model).name}.{weights}"
    if not (target / "openvino_model.bin").exists():
        export = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino", "-m", model]
        options = ["--task", "text-generation-with-past", "--weight-format", *FORMATS[weights]]
        subprocess.run([*export, *options, str(target)], check=True, stdout=sys.stderr)
    return target


class Worker:
    def __init__(self, model: str, weights: str, threads: str, _kv_type: str) -> None:
        self.path = converted(model, weights)
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 3, 16384  # every prompt goes in the first step
        properties = {"INFERENCE_NUM_THREADS": int(threads)}
        self.pipeline = genai.ContinuousBatchingPipeline(self.path, scheduler, "CPU", properties)
        self.rng = np.random.default_rng(0)
        self.handles: list[Any] = []
        self.requests = 0

    def prefill(self, tokens: int) -> float:
        self._submit(1, tokens, 0)
        return self._step()

    def start(self, users: int, tokens: int, steps: int) -> None:
        self._submit(users, tokens, steps)
        self._step()

    def decode(self, steps: int) -> float:
        return statistics.median(self._step() for _ in range(steps))

    def _submit(self, users: int, tokens: int, steps: int) -> None:
        assert not self.pipeline.has_non_finished_requests()
        config = genai.GenerationConfig(max_new_tokens=1 + steps, ignore_eos=True)
        prompts = enumerate(self.rng.integers(0, 30000, (users, 1, tokens)), self.requests)
        self.handles = [self.pipeline.add_request(number, ov.Tensor(prompt), config) for number, prompt in prompts]
        self.requests += users

    def _step(self) -> float:
        assert self.pipeline.has_non_finished_requests()
        start = time.perf_counter()
        self.pipeline.step()
        return time.perf_counter() - start


if __name__ == "__main__":
    worker = Worker(*sys.argv[1:])
    print((worker.path / "openvino_model.bin").stat().st_size, flush=True)
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
