"""Capture and replay, on every device."""

import time
import weakref

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from support.devices import NATIVE, assert_same_bits

ROWS, WIDTH = 5, 96


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pytest_generate_tests(metafunc):
    only = metafunc.config.getoption("--only-device")
    metafunc.parametrize("device", [only] if only else ["numpy", *NATIVE, "mesh:2"], indirect=True)


@pytest.fixture
def device(request):
    with open_device(request.param, threads=3) as opened:
        yield opened


@pytest.fixture
def x(device):
    return device.empty((ROWS, WIDTH))


def stack(device, layers=4):
    """Residual layers: each input must outlive the temporaries made after it, and the first result all of them."""
    w, gain = device.tensor(normal(WIDTH, WIDTH), shards=3), device.tensor(normal(WIDTH))

    def forward(x):
        first = x = ops.matmul(x, w)
        for _ in range(layers):
            x = ops.matmul(ops.swiglu(ops.rms_norm(x, gain, 1e-5), w, w), w, residual=x)
        return first, x

    return forward


@pytest.fixture(params=["traced", "untraced"])
def runner(request, device):
    """runner(workload) is a function that runs it on arrays."""
    if request.param == "traced":
        return lambda workload: device.compile(workload).replay
    return lambda workload: lambda *arrays: device.run(workload, *arrays)


def test_each_run_equals_eager_on_its_own_input(device, x, runner):
    forward = stack(device)
    workload = device.capture(forward, x)
    run = runner(workload)
    for seed in (1, 2):
        values = normal(ROWS, WIDTH, seed=seed)
        run(values)
        for replayed, eager in zip(workload.outputs, forward(device.tensor(values)), strict=True):
            assert_same_bits(replayed.numpy(), eager.numpy())


def test_spans_are_ordered_and_the_parts_add_up(device, x, runner):
    workload = device.capture(stack(device), x)
    run, before = runner(workload), time.monotonic_ns()
    timeline = run(normal(ROWS, WIDTH))
    readings = [before, timeline.submitted, *timeline.spans.flat, time.monotonic_ns()]
    assert len(timeline.spans) == len(workload.ops)
    assert readings == sorted(readings)
    assert timeline.device_ns > 0
    assert timeline.device_ns + timeline.dispatch_ns == timeline.finished - timeline.submitted


@pytest.mark.parametrize(
    "arrays",
    [[normal(1, WIDTH)], [normal(WIDTH, ROWS)], [np.ones((ROWS, WIDTH), np.int32)], [], [normal(ROWS, WIDTH)] * 2],
    ids=["fewer rows", "transposed", "another type", "no input", "two inputs"],
)
def test_a_run_with_other_inputs_raises(device, x, runner, arrays):
    run = runner(device.capture(stack(device), x))
    with pytest.raises(RingmillError, match=r"recorded with inputs \[\(\(5, 96\)"):
        run(*arrays)


def test_the_host_is_shut_out_during_capture_and_let_in_after(device, x):
    values = normal(ROWS, WIDTH)
    trace = device.compile(device.capture(stack(device), x))
    for message, mistake in [
        ("host read", x.numpy),
        ("host write", lambda: device.write(x, values)),
        ("host write", lambda: device.tensor(values)),
        ("host replay", trace.launch),
        ("already open", lambda: device.capture(tuple)),
    ]:
        with pytest.raises(RingmillError, match=message):
            device.capture(mistake)
        assert_same_bits(device.tensor(values).numpy(), values)


def test_capture_runs_nothing_and_each_replay_runs_once(device):
    one, index, total = device.tensor([[1.0]]), device.tensor([0]), device.tensor([[0.0]])
    trace = device.compile(device.capture(lambda: [ops.reshuffle(one, index, total)]))
    for replays in range(3):
        assert total.numpy().item() == replays
        trace.replay()


def test_only_what_a_function_returns_outlives_the_run(device, x):
    w, inner = device.tensor(np.eye(WIDTH)), []
    workload = device.capture(lambda x: ops.matmul(inner.append(ops.matmul(x, w)) or inner[0], w), x)
    device.run(workload, values := normal(ROWS, WIDTH))
    assert_same_bits(workload.outputs[0].numpy(), values)
    for use in (inner[0].numpy, lambda: device.capture(lambda: ops.matmul(inner[0], w))):
        with pytest.raises(RingmillError, match="return it from the captured function"):
            use()


def test_a_launch_keeps_its_tensors_alive(device, x):
    workload = device.capture(stack(device), x)
    launch, storage = device.compile(workload).launch, weakref.ref(workload.ops[0].tensors["w"].storage)
    del workload
    assert storage() is not None
    launch()


def address(memory):
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr()


def test_more_layers_take_no_more_memory(device, x):
    def blocks(layers):
        workload = device.capture(stack(device, layers), x)
        return len({address(op.tensors["out"].storage.memory) for op in workload.ops if "out" in op.tensors})

    assert blocks(40) == blocks(4)
