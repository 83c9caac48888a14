"""Every kind of op is declared whole and truthfully, and a new one needs nothing but its declaration and kernels."""

import importlib
import inspect
import pkgutil
from dataclasses import replace

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, kinds, open_device
from ringmill.device.arrays import FLOAT32, INT32
from ringmill.device.formats import KV_Q8
from ringmill.device.host.device import view
from ringmill.device.kinds.waits import ALL_GATHER, FETCH_EXPERTS, IDLE
from ringmill.device.numpy import kernels, recurrent, sample
from ringmill.device.op import Cost, Kind, Op, Split, row_by_row, whole
from ringmill.device.perf.mock import Hardware
from ringmill.device.workload import Workload
from ringmill.ops.draft import NextPass, continue_draft
from ringmill.ops.launch import launch, like
from support.devices import ArrayMatrix


def kinds_in(package):
    names = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    return {each for name in names for each in vars(importlib.import_module(name)).values() if isinstance(each, Kind)}


SUBMITTED = sorted((kinds_in(kinds) | kinds_in(ops)) - {ALL_GATHER, IDLE}, key=lambda kind: kind.name)
COMPUTED = [kind for kind in SUBMITTED if kind is not FETCH_EXPERTS]  # only the cpu device pages experts


def call_every_op(device):
    """Add a call here for a new kind."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return device.tensor(rng.standard_normal(shape))

    def weights(*shape):
        return device.weights(ArrayMatrix(rng.standard_normal(shape, np.float32)))

    ints, rows = device.tensor, device.tensor([0, 1, 2])
    x, norm = ops.embedding(rows, weights(64, 40)), ops.Norm(normal(64), 1e-5)
    factors = ops.Factors(normal(1, 64, 2), normal(1, 2, 64), ints([[2]]), ints([0, 64]))
    x = ops.matmul(x, weights(64, 64), bias=ops.low_rank(x, factors, ints([0, -1, 0]), norm, None), residual=x)
    x = ops.rope(ops.rms_norm(x, *norm), ops.rope_angles(rows, normal(8)))
    cache = ops.Pages.allocate(device, 1, 2, 16, KV_Q8)
    ops.update_cache(cache, x[:, :32], x[:, 32:], rows)
    x = ops.attention(x, cache, rows, ints([0, 0, 0]), ints([[0]]), 0.25, sinks=normal(4))
    state, dt = ops.State(cache, ops.StateRows(ints([[0]]), ints([ops.EMPTY, -1, -1]), ints([-1, -1, 0]))), x[:, :2]
    x = ops.causal_conv(x, normal(4, 64), state, normal(64))
    x = ops.delta_rule(x[:, :4], x[:, 4:8], x, dt, dt, ints([-1.0, -2.0]), normal(2), state, 1)
    x = ops.selective_scan(x, x[:, :4], x[:, 4:8], dt, ints([-1.0, -2.0]), normal(2), normal(2), state, 1)
    x = ops.gated_norm(x, x, *norm)
    x = ops.layer_norm(x, normal(64), normal(64), 1e-5)
    x = ops.packed_attention(x, x[:, :32], x[:, 32:], ints([0, 0, 2]), ints([2, 2, 3]), 16, 0.25)
    routes = ops.route(normal(3, 4), 2)
    ops.moe_combine(ops.expert_swiglu(x, weights(4, 64, 64), weights(4, 64, 64), routes, norm), routes, x)
    tokens, logprobs = ops.sample(ops.add(x, x), ops.SamplingTensors.allocate(device, 3, 64, 1, 1))
    then = NextPass(ints([9e9]), ints([3]), ints([1, 0, 0]), ints([7]))
    continue_draft(tokens, logprobs, normal(3, 4), normal(3), device.empty((2, 3), INT32), then)


@pytest.fixture(scope="module")
def runs():
    """Each op that was submitted, with the names of the tensors that it changed."""
    found = []
    with open_device("numpy") as device:
        submit = device.submit

        def watched(op):
            before = {name: view(tensor).tobytes() for name, tensor in op.tensors.items()}
            submit(op)
            found.append((op, {name for name in before if view(op.tensors[name]).tobytes() != before[name]}))

        device.submit = watched
        call_every_op(device)
    return found


@pytest.mark.parametrize("kind", COMPUTED, ids=lambda kind: kind.name)
def test_the_declaration_is_true_of_a_run(runs, kind):
    own = [(op, changed) for op, changed in runs if op.kind is kind]
    assert own, "call_every_op leaves it out"
    for op, changed in own:
        assert all(kind.takes(name.rpartition(".")[2]) for name in op.tensors.keys() - {"live"})
        assert changed and {name.rpartition(".")[2] for name in changed} <= set(kind.writes)
        recorded = {tensor: view(tensor) for tensor in (*Workload([op]).sizes(), *op.named(kind.fixed_sizes))}
        cost = op.cost(recorded.__getitem__)  # a profile has no other tensor's values
        assert cost.rows > 0 and cost.nbytes > 0 and kind.items(op, cost.rows, recorded.__getitem__, 4) >= 0
        split = kind.split(op) or Split(1, {})
        assert all(kind.takes(name) for name in (*split.axes, split.rows_by, split.own_rows) if name)


@pytest.mark.parametrize("kind", COMPUTED, ids=lambda kind: kind.name)
def test_the_numpy_meaning_takes_only_tensors_that_have_a_role(kind):
    parameters = inspect.signature((vars(kernels) | vars(recurrent) | vars(sample))[kind.name]).parameters.values()
    assert all(kind.takes(each.name) for each in parameters if "ndarray" in str(each) and each.kind != each.VAR_KEYWORD)


@pytest.mark.parametrize("kind", SUBMITTED, ids=lambda kind: kind.name)
def test_the_cpu_has_a_kernel(kind):
    """Given no arguments, it is the kernel that complains."""
    with open_device("cpu", 1) as device, pytest.raises(RingmillError) as refusal:
        device._kernels_for([(kind.name, {}, {})], None)
    assert "no kernel" not in str(refusal.value)


@pytest.mark.parametrize("part", ["cost", "split", "reads"])
def test_no_part_has_a_default(part):
    parts = {"cost": row_by_row, "split": whole, "reads": ("x",)}
    with pytest.raises(TypeError, match=part):
        Kind("toy", **{name: value for name, value in parts.items() if name != part})


RECURRENCE = Kind(
    "recurrence",
    cost=lambda op, rows, values: Cost(rows, 0, rows * op.tensors["state"].shape[1]),
    split=lambda op: Split(op.tensors["state"].shape[1], {"x": 1, "decay": 0, "state": 1, "out": 1}),
    reads=("x", "decay"),
    writes=("state", "out"),
)


def test_a_new_kind_with_a_state_is_split_by_head_and_priced():
    with open_device("mock:3") as device:
        x, decay, state = device.empty((2, 5 * 8)), device.empty((5,)), device.cache((4, 5, 8, 8), FLOAT32)

        def step():
            launch(RECURRENCE, "Recurrence", x, x=x, decay=decay, state=state, out=(out := like(x)))
            return out

        workload = device.capture(step)
        forecast = device.forecast(workload, Hardware(1e9, 1e9, 1e9, 0))
    recurrence, gather = workload.ops
    assert [[tensor.shape for tensor in part.tensors.values()] for part in recurrence.parts] == [
        [(2, 8 * heads), (heads,), (4, heads, 8, 8), (2, 8 * heads)] for heads in (2, 2, 1)
    ]
    assert [gather.numbers[f"bound{member}"] for member in range(4)] == [0, 16, 32, 40]
    assert forecast.flops == [4, 4, 2]


def test_a_state_is_priced_by_each_members_own_heads():
    with open_device("mock:3") as device:
        x, dt, each = device.empty((3, 7 * 64)), device.empty((3, 7)), device.empty((7,))
        table = device.empty((2, ops.state_pages((7, 16, 64), 3, 64)), INT32)
        rows = ops.StateRows(table, device.tensor([0, ops.CONTINUE, ops.EMPTY]), device.tensor([-1, 0, 1]))
        state = ops.State(ops.Pages.allocate(device, 4, 3, 64), rows)
        workload = device.capture(lambda: ops.selective_scan(x, x[:, :16], x[:, :16], dt, each, each, each, state, 1))
        forecast = device.forecast(workload, Hardware(1e9, 1e9, 1e9, 0))
    assert [workload.ops[1].numbers[f"bound{member}"] for member in range(4)] == [0, 3 * 64, 6 * 64, 7 * 64]
    assert forecast.flops == [heads * 3 * 4 * 16 * 64 for heads in (3, 3, 1)]
    # One load and two saves of the state, and three rows in and out.
    assert forecast.read_bytes == [heads * 4 * (3 * 16 * 64 + 6 * 64) for heads in (3, 3, 1)]


def test_a_tensor_with_no_role_is_refused():
    with open_device("mock") as device, pytest.raises(RingmillError, match="decay is Tensor"):
        launch(replace(RECURRENCE, reads=("x",)), "Recurrence", x := device.empty((1, 8)), x=x, decay=x)


@pytest.mark.parametrize("name", ["numpy", "cpu"])
def test_a_device_with_no_kernel_refuses_it_by_name(name):
    with open_device(name) as device, pytest.raises(RingmillError, match=r"no kernel .*recurrence"):
        device.submit(Op(RECURRENCE, "Recurrence", {}, {}))
