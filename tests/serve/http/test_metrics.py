import pytest

from ringmill.ops import PAGE
from support.server import held, serving, wait_for


def test_counters_and_histograms_match_the_responses(tiny):
    with serving(tiny(), speculate=0) as server:
        responses = [server.complete([5] * 200, max_tokens=count, ignore_eos=True) for count in (10, 30)]
        metrics = server.metrics()
        assert f'ringmill:prompt_tokens_total{{model_name="{server.model}"}} 400' in server.http.get("/metrics").text
    cached = responses[1].usage.prompt_tokens_details.cached_tokens
    first, queued = (sum(r.timings[field] for r in responses) / 1000 for field in ("ttft_ms", "queue_ms"))
    decode, device = (
        sum(r.timings[field] * (r.usage.completion_tokens - 1) for r in responses) / 1000
        for field in ("e2e_ms", "device_ms")
    )
    expected = {
        "generation_tokens_total": 40,
        "prefix_cache_queries_total": 400,
        "prefix_cache_hits_total": cached,
        "num_preemptions_total": 0,
        "request_success_total/length": 2,
        "request_success_total/stop": 0,
        "request_prompt_tokens_sum": 400,
        "request_generation_tokens_sum": 40,
        "request_generation_tokens_bucket/10.0": 1,
        "iteration_tokens_total_sum": 400 - cached + 38,
        "time_to_first_token_seconds_sum": first,
        "request_queue_time_seconds_sum": queued,
        "request_prefill_time_seconds_sum": first - queued,
        "inter_token_latency_seconds_count": 38,
        "inter_token_latency_seconds_sum": decode,
        "request_decode_time_seconds_sum": decode,
        "request_inference_time_seconds_sum": first - queued + decode,
        "request_time_per_output_token_seconds_sum": sum(r.timings["e2e_ms"] for r in responses) / 1000,
        "e2e_request_latency_seconds_sum": first + decode,
    }
    assert cached > 0 and {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert device < metrics["step_seconds_total/device"] < device + first


def test_gauges_show_the_load(tiny):
    with serving(tiny(), max_users=2, kv_memory=8 * PAGE * 256) as server:
        with held(server):
            stream = server.complete([5], n=5, stream=True)
            wait_for(lambda: server.load() == (2, 3))
            assert server.metrics()["kv_cache_usage_perc"] == 2 / 8
        list(stream)
        server.wait_until_idle()
