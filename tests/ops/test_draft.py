import numpy as np
import pytest

from ringmill.ops.draft import NextPass, continue_draft


@pytest.mark.parametrize(("live", "floor", "goes_on"), [(3, 0.54, True), (3, 0.56, False), (0, 0.0, False)])
def test_continue_draft(device, not_on_cuda, live, floor, goes_on):
    count = device.tensor([live])
    tokens = device.tensor([[7, 0], [-1, 0], [9, 0], [4, 0]]).with_live(count)
    logprobs = device.tensor(np.log([[0.3], [np.nan], [1.0], [0.6]])).with_live(count)
    rates, chances = device.tensor(np.tile([0.1, 0.2, 0.4, 0.9], (4, 1))), device.tensor([0.5, 1, 0.5, 1])
    drafted, counts, history = device.tensor(np.full((2, 4), 5)), device.tensor([3, 3, 3]), device.tensor([1, 1, 1])
    then = NextPass(device.tensor([floor]), counts, device.tensor([3, 0, 4, 1]), history)
    continue_draft(tokens, logprobs, rates, chances, drafted, then)
    assert drafted.numpy().tolist() == ([[7, -1, 9, -1], [1, 0, 3, -1]] if live else [[-1] * 4] * 2)
    assert chances.numpy() == pytest.approx([0.1, 0, 0.45, 1] if live else [0.5, 1, 0.5, 1])
    assert history.numpy().tolist() == [1, 1, 7 if live else 1]
    assert counts.numpy().tolist() == [3 * goes_on] * 3
