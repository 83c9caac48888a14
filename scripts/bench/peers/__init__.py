"""Other engines, each driven in a process of its own.

A worker imports nothing from ringmill. It prints its weights' size, and then answers each line of stdin, a JSON list
of a method's name and its arguments, with a line of JSON.
"""

import json
import subprocess
from pathlib import Path
from typing import Any, Self

from ....device import RingmillError

FORMATS = {  # each peer's nearest to --weights
    "llamacpp": {"exact": "bf16", "q8": "q8_0", "q5": "q5_k_m", "q4": "q4_k_m", "q3": "q3_k_m"},
    "ovgenai": {"exact": "bf16", "q8": "int8", "q4": "int4"},
}
KV_TYPES = {"f16": "f16", "q8": "q8_0"}  # llama.cpp's and ik_llama.cpp's; OpenVINO keeps its default, which is 8 bits


class Peer:
    def __init__(self, name: str, *command: object) -> None:
        self._name = name
        try:
            self._process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        except OSError as error:
            raise RingmillError(f"cannot run {command[0]} ({error.strerror})") from None
        self.weight_bytes: int = self._answer()

    @classmethod
    def in_python(cls, name: str, python: Path, model: str, weights: str, threads: int, kv_cache: str = "f16") -> Self:
        """llamacpp.py or ovgenai.py, under the Python of a virtual environment that has that peer."""
        if weights not in FORMATS[name]:
            raise RingmillError(f"{name} has nothing like {weights}; leave that peer out")
        script = Path(__file__).with_name(f"{name}.py")
        return cls(name, python, "-P", script, model, FORMATS[name][weights], threads, KV_TYPES[kv_cache])

    def prefill(self, tokens: int) -> float:
        return float(self.ask("prefill", tokens))

    def start(self, users: int, tokens: int, steps: int) -> None:
        self.ask("start", users, tokens, steps)

    def decode(self, steps: int) -> float:
        return float(self.ask("decode", steps))

    def ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        self._process.communicate()

    def _answer(self) -> Any:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RingmillError(f"{self._name} ended with status {self._process.wait()}, before it answered")
        return json.loads(line)
