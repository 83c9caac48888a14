"""A step's phases and work items, and the simulation that replays them, against sums done by hand."""

from collections import Counter

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, Tensor, open_device
from ringmill.device.perf.simulation import Machine, Phase, rehearse, simulate
from ringmill.serve import Engine
from support.devices import ArrayMatrix, assert_same_bits
from support.tiny import write_tiny


@pytest.mark.parametrize(
    ("seconds", "nbytes", "workers", "expected"),
    [
        ([1] * 8, [0] * 8, 1, 8),
        ([1] * 8, [0] * 8, 4, 2.25),
        ([1] * 9, [0] * 9, 4, 3.25),
        ([1], [0], 4, 1),  # no barrier
        ([6, 1, 1, 1, 1, 1], [0] * 6, 2, 6.25),  # the first worker's other items are stolen
        ([1] * 8, [50] * 8, 4, 4.25),  # four ask for twice the bandwidth
        ([1, 3], [150, 150], 2, 2 + 2 + 0.25),  # two do for a while, and then one has plenty
    ],
)
def test_a_phase(seconds, nbytes, workers, expected):
    assert simulate(Phase(0, 0.5, seconds, nbytes), Machine(workers, 100, 0.25)) == pytest.approx(0.5 + expected)


def test_a_fast_worker_takes_over_a_slow_ones_items():
    assert simulate(Phase(0, 0, [1] * 10, [0] * 10), Machine(2, 100, 0, speeds=[1, 0.25])) == pytest.approx(8)


HYBRIDS = {
    "thin laptop": [1] * 2 + [0.47] * 8,
    "laptop with low-power cores": [1] * 6 + [0.47] * 8 + [0.27] * 2,
    "desktop": [1] * 8 + [0.47] * 16,
    "big.LITTLE": [0.27] * 4 + [1] * 4,
}


@pytest.mark.parametrize("speeds", HYBRIDS.values(), ids=HYBRIDS)
@pytest.mark.parametrize("rows", [1, 128])
def test_matmuls_are_cut_finely_enough_for_unequal_cores(rows, speeds):
    """The matrices are a 1B model's. A matmul's items are alike, so each costs its share of the multiplies."""
    machine, taken, multiplies = Machine(len(speeds), 1, 0, speeds), 0, 0
    with open_device("cpu", 1) as device:
        for depth, width in [(2048, 3072), (2048, 2048), (2048, 8192), (8192, 2048)]:
            w = device.weights(ArrayMatrix(np.zeros((width, depth), np.float16).T))
            workload = device.capture(lambda x, w=w: [ops.matmul(x, w)], device.tensor(np.zeros((rows, depth))))
            items = len(rehearse(device, workload, machine.workers)[-1].seconds)
            taken += simulate(Phase(0, 0, [depth * width / items] * items, [0] * items), machine)
            multiplies += depth * width
    assert 1 <= taken / (multiplies / sum(speeds)) < 1.2


def decode_phases(folder, users, workers, context=300):
    with Engine(folder, device="cpu", threads=2, speculate=0) as engine:
        workload = engine.batch(users, context, 2).step().workload
        phases = rehearse(engine.model.device, workload, workers)
        ours = [(op, op.kind.items(op, op.cost(Tensor.numpy).rows, Tensor.numpy, workers)) for op in workload.ops]
    return phases, ours


@pytest.mark.parametrize("users", [1, 4])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_dense_layer_has_six_phases(tmp_path, model_type, users):
    one, two = (write_tiny(tmp_path / str(n), model_type, num_hidden_layers=n) for n in (1, 2))
    assert len(decode_phases(two, users, 64)[0]) - len(decode_phases(one, users, 64)[0]) == 6


@pytest.mark.parametrize(("users", "workers"), [(1, 2), (1, 64), (32, 64)])
def test_the_mock_counts_the_kernels_items_and_weights_are_read_once(tmp_path, users, workers):
    folder = write_tiny(tmp_path, "llama", intermediate_size=2100, num_hidden_layers=1, vocab_size=2048)
    phases, ours = decode_phases(folder, users, workers)
    last = {phase.kernel: phase for phase in phases}
    for index, (op, items) in enumerate(ours):
        if op.kind.name in ("matmul", "attention", "sample"):
            assert len(last[index].seconds) == items, op.code
        if op.kind.name == "matmul" and (users == 1 or items >= 4 * workers):
            stored = sum(op.tensors[name].storage.nbytes for name in ("w", "gate") if name in op.tensors)
            assert 0.95 * stored < sum(last[index].nbytes) < (1.001 if users == 1 else 1.75) * stored


def test_joined_ops_each_have_a_span_of_their_own(tiny):
    with Engine(tiny("qwen3"), device="cpu", threads=2, speculate=0) as engine:
        batch, device = engine.batch(1, 8, 2), engine.model.device
        workload = batch.step().workload
        device.times_workers = True
        timeline = device.compile(workload).launch()
    codes = Counter(op.code for op, (start, end) in zip(workload.ops, timeline.spans, strict=True) if end > start)
    assert [codes[code] for code in ("RMSNorm", "Rope", "UpdateCache")] == [4, 4, 4]
    assert (np.diff(timeline.spans.ravel()) >= 0).all()
    for (start, end), workers in zip(timeline.spans, timeline.workers, strict=True):
        assert all(start <= began <= ended <= end for began, ended, _ in workers if began)


def test_heads_that_change_lanes_between_two_ops_are_not_joined():
    """The keys begin at head 1 of rope's result, so lane 0 would write what lane 1 has yet to rotate."""
    rng = np.random.default_rng(0)
    with open_device("cpu", 1) as device:
        x, angles = (device.tensor(rng.standard_normal((2, width))) for width in (48, 16))
        traced, eager = (ops.Pages.allocate(device, 1, 2, 16) for _ in range(2))
        slots = device.tensor([0, 1])

        def write(cache):
            ops.update_cache(cache, ops.rope(x, angles)[:, 16:], x[:, :32], slots)
            return []

        device.compile(device.capture(lambda: write(traced))).replay()
        write(eager)
        assert_same_bits(traced.keys.numpy(), eager.keys.numpy())


def test_only_the_cpu_device_can_be_rehearsed():
    with open_device("numpy") as device, pytest.raises(RingmillError, match="use cpu"):
        w = device.weights(ArrayMatrix(np.ones((4, 4), np.float32)))
        rehearse(device, device.capture(lambda: ops.matmul(device.empty((1, 4)), w)), 2)
