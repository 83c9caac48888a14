"""Prometheus metrics. After the prefix, names and meanings are vLLM's, so that dashboards made for it work."""

from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..results import Delta
from .events import AnswerStep, Listener, Load, StepEvent
from .timing import PARTS

_SECONDS = [base * 10.0**power for power in range(-3, 4) for base in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]

Family = TypeVar("Family", Counter, Gauge, Histogram)


class Families:
    """The metrics of all models. Each is made once, and has a series for each model."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._made: dict[str, Any] = {}

    def get(self, kind: Callable[..., Family], name: str, text: str, *labels: str, **more: Any) -> Family:
        if name not in self._made:
            self._made[name] = kind(f"ringmill:{name}", text, ["model_name", *labels], registry=self.registry, **more)
        family: Family = self._made[name]
        return family


class Metrics(Listener):
    """One model's."""

    def __init__(self, families: Families, model: str, load: Callable[[], Load]) -> None:
        self._families, self._model = families, model
        self._gauge("num_requests_running", "Answers that hold KV pages").set_function(lambda: load().running)
        self._gauge("num_requests_waiting", "Answers in the queue").set_function(lambda: load().waiting)
        self._gauge("kv_cache_usage_perc", "Share of KV pages held, 0 to 1").set_function(lambda: load().kv_usage)

        self._prompt = self._counter("prompt_tokens", "Prompt tokens, cached ones included")
        self._generated = self._counter("generation_tokens", "Tokens generated")
        self._queries = self._counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache")
        self._hits = self._counter("prefix_cache_hits", "Prompt tokens found in the prefix cache")
        self._preemptions = self._counter("num_preemptions", "Answers that gave up their pages to older ones")
        self._drafts = self._counter("spec_decode_num_drafts", "Drafts that a step verified")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Tokens drafted")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Drafted tokens that were right")
        self._experts = (
            self._counter("expert_lookups", "Experts that steps needed, when some are on disk"),
            self._counter("expert_hits", "Experts that were in memory when a step needed them"),
            self._counter("expert_read_bytes", "Bytes of experts read from disk"),
        )
        ended = self._family("request_success", "Answers that ended", "finished_reason")
        self._ended = {reason: ended.labels(model, reason) for reason in ("stop", "length", "abort", "error")}
        self._by_tenant = self._family("tenant_tokens", "Tokens of each tenant", "tenant", "kind")
        parts = self._family("step_seconds", "Time spent in steps, by part of the split", "part")
        self._parts = {part: parts.labels(model, part) for part in PARTS}

        self._step_tokens = self._histogram("iteration_tokens_total", "Tokens in a step")
        self._prompt_lengths = self._histogram("request_prompt_tokens", "Tokens in a prompt")
        self._answer_lengths = self._histogram("request_generation_tokens", "Tokens in an answer")
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token")
        self._gaps = self._histogram("inter_token_latency_seconds", "From one token to the next")
        self._per_token = self._histogram("request_time_per_output_token_seconds", "An answer's mean time per token")
        self._total = self._histogram("e2e_request_latency_seconds", "From arrival to the last token")
        self._queued = self._histogram("request_queue_time_seconds", "From arrival to the first step")
        self._prefill = self._histogram("request_prefill_time_seconds", "From the first step to the first token")
        self._decode = self._histogram("request_decode_time_seconds", "From the first token to the last")
        self._inference = self._histogram("request_inference_time_seconds", "From the first step to the last token")

    def on_step(self, step: StepEvent) -> None:
        for part, counter in self._parts.items():
            counter.inc(getattr(step.time, part) / 1e9)
        self._step_tokens.observe(step.rows)
        self._preemptions.inc(step.preemptions)
        for counter, count in zip(self._experts, step.experts or (), strict=False):
            counter.inc(count)
        for answer in step.answers:
            if answer.drafted:
                self._drafts.inc()
                self._drafted.inc(answer.drafted)
                self._accepted.inc(answer.accepted)
            for delta in answer.deltas:
                self._observe(answer, delta)

    def on_dropped(self, reason: str, answers: int) -> None:
        self._ended[reason].inc(answers)

    def _observe(self, answer: AnswerStep, delta: Delta) -> None:
        watch = answer.stopwatch
        self._generated.inc(len(delta.token_ids))
        self._bill(answer, "generation", len(delta.token_ids))
        if answer.generated > len(delta.token_ids):
            if delta.token_ids:
                self._gaps.observe(watch.gap / 1e9)
        else:
            self._prompt.inc(answer.prompt_length)
            self._bill(answer, "prompt", answer.prompt_length)
            self._queries.inc(answer.prompt_length)
            self._hits.inc(delta.cached_tokens)
            if (ttft_ms := watch.timings().ttft_ms) is not None:
                self._first_token.observe(ttft_ms / 1000)
        if delta.finish_reason and (t := delta.timings):
            self._ended[delta.finish_reason].inc()
            self._prompt_lengths.observe(answer.prompt_length)
            self._answer_lengths.observe(answer.generated)
            queued, first, per_token = ((ms or 0) / 1000 for ms in (t.queue_ms, t.ttft_ms, t.e2e_ms))
            self._queued.observe(queued)
            if answer.generated:
                decode = per_token * (answer.generated - 1)
                self._prefill.observe(first - queued)
                self._decode.observe(decode)
                self._inference.observe(first - queued + decode)
                self._total.observe(first + decode)
            if per_token:
                self._per_token.observe(per_token)

    def _bill(self, answer: AnswerStep, kind: str, tokens: int) -> None:
        if tenant := answer.sequence.tenant:
            self._by_tenant.labels(self._model, tenant, kind).inc(tokens)

    def _gauge(self, name: str, text: str) -> Gauge:
        return self._families.get(Gauge, name, text).labels(self._model)

    def _family(self, name: str, text: str, *labels: str) -> Counter:
        return self._families.get(Counter, name, text, *labels)

    def _counter(self, name: str, text: str) -> Counter:
        return self._family(name, text).labels(self._model)

    def _histogram(self, name: str, text: str) -> Histogram:
        buckets = [round(edge, 4) for edge in _SECONDS] if name.endswith("seconds") else _TOKENS
        return self._families.get(Histogram, name, text, buckets=buckets).labels(self._model)
