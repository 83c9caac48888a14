"""decode-bench --profile, and ringmill report on what it writes."""

import csv
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from ringmill import ops
from ringmill.device.workload import Op
from support.perfetto import query
from support.tiny import COMMON

KERNEL, GAP = "DEVICE KERNEL DURATION [ns]", "OP TO OP LATENCY [ns]"
STEPS = 11
STORED = Path(__file__).with_name("profile_v1")


@pytest.fixture
def profile(command, tiny, tmp_path):
    def record(name="dump", *flags, model="mixtral", users=3):
        folder = tmp_path / name
        lengths = "--prompt-tokens", 40, "--new-tokens", STEPS + 1, "--users", users
        done = command("decode-bench", tiny(model), "--json", "--profile", folder, "--threads", 2, *lengths, *flags)
        assert done.returncode == 0, done.stderr
        return folder, json.loads(done.stdout)

    return record


def kernels(folder, phase=None):
    with (folder / "ops.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if phase in (None, row["PHASE"])]


def slow_attention(monkeypatch, ns):
    """A kernel that is called Attention waits after each real one."""
    attention = ops.attention

    def slow(q, *arguments):
        q.device.submit(Op("pause", "Attention", {}, {"before_ns": 0, "inside_ns": ns}))
        return attention(q, *arguments)

    monkeypatch.setattr(ops, "attention", slow)


@pytest.mark.parametrize("flags", [[], ["--no-trace"], ["--device", "numpy"], ["--weights", "q4"]], ids=str)
def test_kernels_and_gaps_add_up_to_the_split(profile, flags):
    folder, timings = profile("dump", *flags)
    rows = kernels(folder, "decode")
    assert len({row["STEP"] for row in rows}) == STEPS
    assert sum(int(row[KERNEL]) for row in rows) / STEPS / 1e6 == pytest.approx(timings["device_ms"])
    assert sum(int(row[GAP]) for row in rows) / STEPS / 1e6 == pytest.approx(timings["dispatch_ms"])
    starts = [int(row["HOST START TS"]) for row in kernels(folder)]
    assert starts == sorted(starts)
    assert all(0 <= float(row["WORKER IMBALANCE"]) <= 0.5 for row in rows)
    assert {"Matmul", "UpdateCache", "MoeCombine"} <= {row["OP CODE"] for row in rows}


def test_rows_bytes_and_flops_follow_from_the_config(profile):
    folder, timings = profile(model="llama", users=3)
    hidden, heads, kv_heads, dim = 72, 6, 2, 16
    step = [row for row in kernels(folder, "decode") if row["STEP"] == "1"]
    first = {row["NAME"]: row for row in step if row["LAYER"] == "0"}
    qkv, attention = first["RMSNormMatmul qkv"], first["Attention"]
    width = (heads + 2 * kv_heads) * dim
    assert [int(qkv[name]) for name in ("ROWS", "INPUT_1_Y", "INPUT_1_X", "FLOPS")] == [
        3,
        hidden,
        width,
        6 * hidden * width,
    ]
    assert int(attention["FLOPS"]) == 3 * 41 * heads * dim * 4
    assert int(attention["BYTES"]) == 3 * (41 * kv_heads * dim * 2 * 2 + 2 * heads * dim * 4)
    assert {row["LAYER"] for row in step} == {"", *map(str, range(COMMON["num_hidden_layers"]))}
    prefill = {row["NAME"]: int(row["ROWS"]) for row in kernels(folder, "prefill")}
    assert (prefill["Attention"], prefill["RMSNormMatmul head"]) == (120, 3)
    assert timings["e2e_p10_ms"] <= timings["e2e_median_ms"] <= timings["e2e_p90_ms"]


def test_only_the_chosen_experts_count(profile):
    folder, _ = profile(users=1)
    run = json.loads((folder / "profile.json").read_text())
    assert [sum(layer) for layer in run["expert_rows"]["1 user at 40 tokens, decode"]] == [2 * STEPS] * 2
    assert run["format_version"] == 1 and run["settings"]["threads"] == 2 and run["hardware"]["cores"] >= 1
    weights = {}
    for row in kernels(folder):
        if row["NAME"] == "Matmul down" and row["LAYER"] == "0":
            weights[row["PHASE"]] = int(row["BYTES"]) - int(row["ROWS"]) * (100 + 72) * 4
    assert weights["decode"] == weights["prefill"] // 2  # two experts of four


def test_slices_of_a_lane_never_overlap(profile):
    folder, _ = profile()
    events, lanes = json.loads((folder / "trace.json").read_text())["traceEvents"], defaultdict(list)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert list(names.values()) == ["host", "kernels", "worker 0", "worker 1"]
    for event in events:
        if event["ph"] == "X":
            assert not lanes[event["tid"]] or lanes[event["tid"]][-1] <= event["ts"]
            lanes[event["tid"]].append(event["ts"] + event["dur"])
    assert len(lanes[2]) == len(kernels(folder)) <= len(lanes[3]) + len(lanes[4])


def test_a_sweep_has_a_case_for_each_pair(command, tiny, tmp_path):
    flags = "--users", "1,2", "--prompt-tokens", "8,70", "--new-tokens", 3, "--profile", tmp_path
    cases = map(json.loads, command("decode-bench", tiny(), "--json", *flags).stdout.splitlines())
    assert [(case["prompt_tokens"], case["users"]) for case in cases] == [(8, 1), (8, 2), (70, 1), (70, 2)]
    assert command("ringmill", "report", tmp_path).stdout.count(", decode:") == 4


def test_a_comparison_names_a_q8_cache(command, profile):
    (plain, _), (small, _) = profile("plain"), profile("small", "--kv-cache", "q8")
    before, after = command("ringmill", "report", small, "--against", plain).stdout.splitlines()[1:3]
    assert "KV cache" not in before and "a q8 KV cache" in after


def test_a_slowed_kernel_leads_the_comparison_and_fails_the_gate(command, profile, monkeypatch):
    fast, _ = profile("fast")
    slow_attention(monkeypatch, 20_000_000)
    slow, _ = profile("slow")
    assert " ms goes to Attention" in command("ringmill", "report", slow).stdout.split("1. ")[1].splitlines()[0]

    worse = command("ringmill", "report", slow, "--against", fast, "--fail-over", 50)
    assert worse.stdout.startswith("Largest change: Attention, +") and worse.returncode == 3
    assert "slower" in worse.stderr

    better = command("ringmill", "report", fast, "--against", slow, "--fail-over", 50)
    assert better.stdout.startswith("Largest change: Attention, -") and better.returncode == 0
    name, predicted, gained, *_ = better.stdout.split("earlier loss")[1].splitlines()[2].split()
    assert name == "Attention" and min(float(predicted), float(gained)) > 39  # two layers


def test_a_kernel_slowed_in_a_later_case_leads_too(command, tiny, tmp_path):
    flags = "--prompt-tokens", 8, "--new-tokens", 9, "--profile"
    command("decode-bench", tiny(), "--users", "1,2", *flags, tmp_path / "before")
    after = shutil.copytree(tmp_path / "before", tmp_path / "after")
    assert command("ringmill", "report", after, "--against", tmp_path / "before").stdout.startswith("No change")
    rows = kernels(after)
    with (after / "ops.csv").open("w", newline="", encoding="utf-8-sig") as file:  # as a spreadsheet might save it
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(r | {KERNEL: "1,5E+07"} if (r["NAME"], r["ROWS"]) == ("Rope", "2") else r for r in rows)
    first = command("ringmill", "report", after, "--against", tmp_path / "before").stdout.splitlines()[0]
    assert first.startswith("Largest change: Rope, +") and "2 users" in first

    command("decode-bench", tiny(), "--users", "1", *flags, after)
    assert "only one has it: 2 users" in command("ringmill", "report", after, "--against", tmp_path / "before").stdout


def test_a_dump_of_format_1_opens(command):
    done = command("ringmill", "report", STORED)
    assert done.returncode == 0 and "1 user at 4 tokens, decode" in done.stdout and "Expert load" in done.stdout


@pytest.mark.parametrize(
    ("file", "change", "mention"),
    [
        ("profile.json", lambda text: text[:100], "profile.json is damaged"),
        ("profile.json", lambda text: "[]", "profile.json is damaged"),
        ("profile.json", lambda text: text.replace('"format_version": 1', '"format_version": 9'), "version 9"),
        ("profile.json", lambda text: text.replace('"tokens": 4', '"tokens": Infinity'), "profile.json is damaged"),
        ("profile.json", lambda text: text.replace("[[", "[[], [-1], ["), "profile.json is damaged"),
        ("ops.csv", lambda text: text[: len(text) // 2], "ops.csv is damaged"),
        ("ops.csv", lambda text: text.replace("FLOPS", "x"), "ops.csv is damaged"),
    ],
)
def test_a_damaged_dump_is_named(command, tmp_path, file, change, mention):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(change((tmp_path / file).read_text()))
    done = command("ringmill", "report", tmp_path)
    assert done.returncode == 1 and mention in done.stderr and done.stderr.count("\n") == 1


def test_refusals(command, tiny, profile, tmp_path):
    (tmp_path / "file").touch()
    for arguments, mention in [
        (("ringmill", "report", tmp_path), "cannot be read"),
        (("ringmill", "report", STORED, "--fail-over", 5), "--against"),
        (("ringmill", "report", STORED, "--against", profile()[0]), "share no case"),
        (("decode-bench", tiny(), "--profile", tmp_path / "file"), "--profile"),
    ]:
        done = command(*arguments)
        assert done.returncode == 1 and mention in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("weights", ["exact", "q4"])
def test_tt_perf_report_reads_the_csv(profile, tmp_path, weights):
    folder, _ = profile("dump", "--weights", weights)
    tool = Path(sys.executable).with_name("tt-perf-report")
    done = subprocess.run([tool, folder / "ops.csv", "--csv", "out.csv"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with (tmp_path / "out.csv").open() as file:
        theirs = [float(row["Device Time"]) for row in csv.DictReader(file)]
    assert theirs == pytest.approx([int(row[KERNEL]) / 1000 for row in kernels(folder)], abs=0.001)


@pytest.mark.full
def test_perfetto_loads_the_trace_whole(profile):
    folder, _ = profile()
    slices = sum(event["ph"] == "X" for event in json.loads((folder / "trace.json").read_text())["traceEvents"])
    faults = "select count(*) from stats where value > 0 and severity in ('error', 'data_loss')"
    counts = query(folder / "trace.json", faults, "select count(*) from slice where depth = 0")
    assert counts == [0, slices]
