"""Measures run-batch against Engine.generate, on the same requests."""

import json
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from ...serve.batch.job import Job
from ...serve.batch.plan import open_plan
from ...serve.batch.results import open_results
from ...serve.batch.runner import Runner
from ...serve.loading.settings import Settings
from ...serve.registry.entry import Spec
from ...serve.registry.registry import Registry
from ..accuracy import sample_text
from ..command import loads_model, run
from ..flags import NewTokens, Rounds, option


@loads_model
def batch(
    settings: Settings,
    lines: Annotated[int, option("COUNT", "Requests in the file.", min=1)] = 256,
    new_tokens: NewTokens = 16,
    rounds: Rounds = 3,
) -> None:
    """The job's time includes reading the file and writing the rows. Neither side's includes loading the model."""
    words, ratios = sample_text().split(), []
    prompts = [f"{number}. {' '.join(words[number % 200 :][:12])}" for number in range(lines)]
    sampling = {"max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    spec = Spec(replace(settings, prefix_cache=False), ["model"])
    with tempfile.TemporaryDirectory() as folder, Registry([spec]) as registry:
        engine = registry.lease(registry.start().default).engine.result()
        requests = (
            {"custom_id": prompt, "url": "/v1/completions", "body": {"prompt": prompt, **sampling}}
            for prompt in prompts
        )
        (path := Path(folder, "in.jsonl")).write_text("\n".join(map(json.dumps, requests)))
        engine.generate(prompts[:64], **sampling)
        job = Job(settings)
        for number in range(rounds):
            began = time.perf_counter()
            engine.generate(prompts, **sampling)
            middle = time.perf_counter()
            with open_plan(path) as plan, open_results(Path(folder, f"{number}.jsonl"), plan, job) as results:
                Runner(registry, results).run(plan, lambda: None)
            assert (results.rows, results.errors) == (lines, 0)
            ratios.append((middle - began) / (time.perf_counter() - middle))
    print(f"run-batch over Engine.generate: {statistics.median(ratios):.3f}, of {[round(each, 3) for each in ratios]}")


if __name__ == "__main__":
    run("batch", batch)
