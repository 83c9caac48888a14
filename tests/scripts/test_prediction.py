"""decode-bench on the mock device, against arithmetic done by hand and against the real mesh."""

import json

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.models.sources.shapes import WeightShapes
from ringmill.models.sources.source import Folder
from ringmill.scripts.bench.shapes import SHAPES
from ringmill.serve import Engine
from support.tiny import write_tiny

HOST = ["--bandwidth", 100, "--multiply-rate", 2000]
LLAMA_70B_WEIGHTS = 70_553_706_496  # as its publisher counts them


@pytest.fixture
def predicted(command, tmp_path):
    def run(shape, device, *flags, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape] | overrides))
        done = command("decode-bench", tmp_path, "--device", device, "--json", "--users", 1, *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_llama_3_70b_on_one_host(predicted):
    case, looked_up = predicted("llama-3-70b", "mock", *HOST, dtype="float16"), 128256 * 8192
    assert case["prediction"] is True
    assert case["weight_bytes"] == pytest.approx(2 * LLAMA_70B_WEIGHTS, rel=1e-4)
    assert case["per_member"]["kv_bytes"] == [2 * 80 * 8 * 128 * 2 * (128 + 64)]
    assert case["per_member"]["flops"] == [pytest.approx(2 * (LLAMA_70B_WEIGHTS - looked_up), rel=0.005)]
    assert case["e2e_tsu"] == pytest.approx(100e9 / (2 * (LLAMA_70B_WEIGHTS - looked_up)), rel=0.01)
    assert (case["per_member"]["sent_bytes"], case["collective_ms"]) == ([0], 0)


def test_many_threads_pay_for_barriers(predicted):
    flags = "--bandwidth", 300, "--multiply-rate", 8000, "--weights", "q4"
    ideal, many = (predicted("llama-3-8b", "mock", *flags, "--threads", threads) for threads in (1, 64))
    assert 32 * 5 * 0.005 < many["device_ms"] - ideal["device_ms"] < 0.2 * ideal["device_ms"]


def test_a_q8_cache_takes_a_byte_for_each_number_and_four_for_each_head(predicted):
    case = predicted("llama-3-8b", "mock", *HOST, "--kv-cache", "q8")
    assert case["per_member"]["kv_bytes"] == [2 * 32 * 8 * (128 + 4) * (128 + 64)]


def test_eight_hosts_pay_for_every_hop_and_byte(predicted):
    link = "--link", 1, "--link-latency", 50
    case = predicted("llama-3-70b", "mock:8", *HOST, *link, num_hidden_layers=4)
    floats, gathers = 4 * (10240 + 8192 + 8192 + 28672 + 8192) + 128256, 5 * 4 + 2
    assert case["per_member"]["sent_bytes"] == [pytest.approx(4 * floats * 7 / 8, abs=4 * 8192)] * 8
    assert case["collective_ms"] == pytest.approx(gathers * 7 * 0.05 + 4 * (floats * 7 / 8 + 7 * 8192) / 1e6, rel=0.01)
    assert np.ptp(case["per_member"]["weight_bytes"]) == 0


def test_one_user_of_mixtral_keeps_only_two_of_eight_hosts_busy_with_experts(predicted):
    flags = *HOST, "--link", 1000, "--link-latency", 0
    one, eight = (predicted("mixtral-8x7b", device, *flags)["device_ms"] for device in ("mock", "mock:8"))
    experts, rest = 32 * 2 * 3 * 4096 * 14336, 32 * 4096 * (6144 + 4096) + 32000 * 4096
    assert eight / one == pytest.approx((experts / 2 + rest / 8) / (experts + rest), rel=0.03)


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "granitemoe"])
def test_the_shapes_and_the_bytes_are_those_of_a_real_load(command, tmp_path, model_type):
    folder = write_tiny(tmp_path, model_type, attention_bias=True, mlp_bias=True)
    shapes = WeightShapes(folder)
    with Folder(folder).checkpoint(shapes.config) as checkpoint:
        for *key, matrix in checkpoint.all_matrices():
            [shape] = shapes.matrices(*key)
            assert {name: getattr(matrix, name) for name in vars(shape)} == vars(shape)
    flags = "decode-bench", folder, "--weights", "q8", "--json", "--users", 1, "--new-tokens", 2, "--device"
    mock, real = (json.loads(command(*flags, *device).stdout) for device in (["mock:3", *HOST], ["mesh:3"]))
    vectors = (sum(mock["per_member"]["weight_bytes"]) - real["weight_bytes"]) / 2  # a real mesh counts them once
    biases = 2 * {"llama": 160 + 72 + 100 + 100 + 72, "mixtral": 0, "granitemoe": 160 + 72}[model_type]
    assert vectors == 4 * (5 * 72 + biases)


def test_this_machine_is_measured_and_the_output_says_what_it_is(command, tiny):
    done = command("decode-bench", tiny(), "--device", "mock", "--users", "1,4")
    assert done.stdout.startswith("A PREDICTION, not a measurement")
    assert done.stdout.count("t/s/u predicted") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--link", 1], "add --device mock"),
        (["--device", "mock", "--bandwidth", 0], "--bandwidth is 0"),
        (["--device", "mock", "--link", "nan"], "--link is nan"),
        (["--device", "mock", *HOST, "--threads", 0], "threads is 0"),
        (["--device", "mock", "--accuracy"], "runs no kernels"),
        (["--device", "mock", "--speculate", 3], "plain decode"),
        (["--device", "mock", *HOST, "--prompt-tokens", 600], "512 positions"),
    ],
)
def test_mistakes(command, tiny, flags, message):
    done = command("decode-bench", tiny(), *flags)
    assert done.returncode == 1 and message in done.stderr and not done.stdout


def test_ops_have_shapes_but_no_values_and_nothing_is_served(tiny):
    with open_device("mock:4") as device:
        y = ops.matmul(device.empty((32, 1 << 20), shards=24), device.empty((1 << 20, 1 << 20)))
        assert y.shape == (32, 1 << 20)
        with pytest.raises(RingmillError, match="computes nothing"):
            y.numpy()
    with pytest.raises(RingmillError, match="makes no tokens"):
        Engine(tiny(), device="mock")
