"""Which points of a test's parameter grid run on the slow devices, or in a slow test. The rest are marked `long`.

Every point of any other test always runs on numpy, on this machine's kernel sets and on the small meshes.
"""

import os
import random
from collections import defaultdict
from itertools import islice

import pytest

SLOW_DEVICES = ("emulated:", "mesh:8", "mpi", "cuda")
_MOST_SLOW_POINTS = 1  # of one test, in Triton's interpreter
DEVICE_FIXTURES = ("device", "one_and_three_threads")

# A point of these takes a second or more, mostly to calibrate or to start processes, so every fifth one runs.
SLOW_GRIDS = (
    "test_every_family_drafts",
    "test_quantised_and_on_a_mesh",
    "test_the_draft_samples_as_the_target_does",
    "test_right_wrong_and_mixed_drafts_give_the_same_answer",
    "test_a_rank_that_cannot_load_the_same_model_ends_the_job",
    "test_auto",
)

# Triton's interpreter takes from seconds to a minute for a case of these tests. The first set numbers the cases that
# it always runs, and the second those that --long adds. The others are marked `gpu`.
REST = range(1000)
INTERPRETED_CASES = {
    # attention
    "test_head_shapes": ({1}, REST),
    "test_decode_at_every_edge": ((), {0, 4}),
    "test_prefill": ({5}, {8, 12}),
    "test_several_users_mix_prefill_and_decode": ({1}, REST),
    "test_bits_do_not_depend_on_chunks_or_threads": ((), {2}),
    "test_bits_do_not_depend_on_other_users": ((), REST),
    # formulas, matmuls and experts
    "test_fusing_never_changes_a_bit": ((), REST),
    "test_every_16_bit_weight_decodes_exactly": ((), {1, 3}),
    "test_a_tokens_bits_depend_on_no_other_token_and_no_thread": ((), REST),
    # sampling
    "test_draws_follow_the_distribution": ((), {0}),
    "test_a_cut_through_a_tie_keeps_the_lower_tokens": ((), {1, 8}),
    "test_top_k_among_weights_that_nearly_tie": ((), REST),
    "test_scores_far_beyond_the_exponentials_range": ((), REST),
    "test_masks": ((), REST),
    "test_the_token_is_where_the_keyed_random_number_falls": ({5}, {0, 3, 10, 12, 15}),
    # whole models
    "test_logits_match_transformers": ({3}, REST),
    "test_the_split_and_the_dump_agree": ((), REST),
    "test_q8_is_as_near_the_exact_logits_as_on_cpu": ((), REST),
    "test_the_same_bits_alone_and_in_chunks_among_others": ((), REST),
}


def thin(items, config):
    """Marks the points to leave out."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if config.getoption("--only-device") == "cuda" and not interpreted:
        return
    grids = defaultdict(list)
    for item in items:
        grids[item.nodeid.partition("[")[0], device_of(item)].append(item)
    for (test, device), grid in grids.items():
        if interpreted and grid[0].originalname in INTERPRETED_CASES:
            always, longer = INTERPRETED_CASES[grid[0].originalname]
            for number, item in enumerate(grid):
                if number not in always:
                    item.add_marker(pytest.mark.long if number in longer else pytest.mark.gpu)
        elif grid[0].originalname in SLOW_GRIDS:
            for item in set(grid) - set(grid[::5]):
                item.add_marker(pytest.mark.long)
        elif device.startswith(SLOW_DEVICES) or (device and config.pluginmanager.has_plugin("support.sanitized")):
            most = _MOST_SLOW_POINTS if interpreted else None
            for item in set(grid) - set(islice(each_value_once(grid, seed=test + device), most)):
                item.add_marker(pytest.mark.long)


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def device_of(item):
    return next((str(value) for name, value in parameters(item).items() if name in DEVICE_FIXTURES and value), "")


def each_value_once(grid, seed):
    """A few points that between them have every value of every parameter. Each seed combines the values differently."""
    values = {item: {(name, repr(value)) for name, value in parameters(item).items()} for item in grid}
    missing, shuffled = set().union(*values.values()), random.Random(seed).sample(grid, len(grid))
    while missing:
        yield (best := max(shuffled, key=lambda item: len(values[item] & missing)))
        missing -= values[best]
