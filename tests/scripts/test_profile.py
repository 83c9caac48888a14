"""decode-bench --profile, and ringmill report on what it writes."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from ringmill import ops
from support.adapters import write_adapter
from support.devices import pause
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

    def slow(q, *arguments, **more):
        q.device.submit(pause(0, ns, "Attention"))
        return attention(q, *arguments, **more)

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


def set_lost(folder, share):
    run = json.loads((folder / "profile.json").read_text())
    for step in run["steps"]:
        step["cpu_lost"] = {"run_queue": share, "steal": 0, "throttled": 0}
    (folder / "profile.json").write_text(json.dumps(run))


def with_times(folder, copy, ms_by_name):
    """A copy of a dump in which those kernels take that long in each step, and all others 1 µs each."""
    rows, run = kernels(shutil.copytree(folder, copy)), json.loads((folder / "profile.json").read_text())
    for number, step in enumerate(run["steps"]):
        own = [row for row in rows if row["STEP"] == str(number)]
        for row in own:
            calls = sum(other["NAME"] == row["NAME"] for other in own)
            row[KERNEL] = int(ms_by_name.get(row["NAME"], 0) * 1e6 / calls) or 1000
        total = sum(row[KERNEL] for row in own)
        step |= {"device_ns": total, "e2e_ns": total, "dispatch_ns": 0, "readback_ns": 0, "host_ns": 0}
    (copy / "profile.json").write_text(json.dumps(run))
    with (copy / "ops.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    set_lost(copy, 0)
    return copy


def test_the_headline_names_what_moved_with_the_token(command, profile, tmp_path):
    folder, _ = profile()
    before = with_times(folder, tmp_path / "a", {"Attention": 10, "Rope": 1, "Sample": 1})
    after = with_times(folder, tmp_path / "b", {"Attention": 5, "Rope": 5, "Sample": 4})
    lines = command("ringmill", "report", after, "--against", before).stdout.splitlines()
    assert lines[0].startswith("+2.000 ms per token") and lines[2].startswith("Largest change: Rope, +4.000")

    done = command("ringmill", "report", after, "--against", before, "--json", "--fail-over", 5)
    report = json.loads(done.stdout)
    case = report["against"]["cases"][0]
    assert (done.returncode, report["format_version"], case["phase"], case["largest"]) == (3, 1, "decode", "Rope")
    assert case["total"]["change_ms"] == pytest.approx(2) and report["against"]["differences"] == {}
    assert {op["name"]: op["ms"] for op in report["cases"][0]["ops"]}["Sample"] == pytest.approx(4)
    assert "ends in .html" in command("ringmill", "report", after, "--html", after / "ops.csv").stderr


def test_lost_cpu_is_not_blamed_on_a_kernel(command, profile, tmp_path):
    folder = with_times(profile()[0], tmp_path / "a", {"Attention": 100})
    assert "WARNING" not in command("ringmill", "report", folder).stdout
    set_lost(folder, 0.6)
    assert "not running for 60% of the time" in command("ringmill", "report", folder).stdout
    losses = json.loads(command("ringmill", "report", folder, "--json").stdout)["cases"][0]["losses"]
    assert [(loss["name"], round(loss["ms"])) for loss in losses[:2]] == [("lost CPU", 60), ("Attention", 40)]
    calm = with_times(folder, tmp_path / "b", {"Attention": 40})
    compared = command("ringmill", "report", folder, "--against", calm, "--fail-over", 5)
    assert "Largest change: lost CPU, +60" in compared.stdout and "on a busy machine" in compared.stderr


def test_a_busy_core_is_noticed(tiny, tmp_path):
    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    flags = "--users", "8", "--new-tokens", "300", "--threads", "1", "--json", "--profile", tmp_path
    bench = [Path(sys.executable).with_name("decode-bench"), tiny(), *flags]
    with subprocess.Popen(["sh", "-c", "while :; do :; done"], preexec_fn=on_one_core) as busy:
        try:
            done = subprocess.run(bench, preexec_fn=on_one_core, capture_output=True, text=True)
        finally:
            busy.kill()
    assert json.loads(done.stdout)["cpu_lost"]["run_queue"] > 0.25 and "waiting for a core" in done.stderr
    assert "waiting for a core" in (tmp_path / "report.html").read_text()


def test_a_sweep_of_formats(command, tiny, tmp_path):
    flags = "--users", "1,2", "--new-tokens", 3, "--json", "--profile", tmp_path
    lines = command("decode-bench", tiny(), "--weights", "exact, q8", *flags).stdout.splitlines()
    cases = [(case["weights"], case["users"]) for case in map(json.loads, lines)]
    assert cases == [("exact", 1), ("exact", 2), ("q8", 1), ("q8", 2)]
    compared = command("ringmill", "report", tmp_path / "q8", "--against", tmp_path / "exact").stdout
    assert "Settings that differ: weights exact -> q8\n" in compared
    refused = command("decode-bench", tiny(), "--weights", "exact,q2")
    assert "q2" in refused.stderr and not refused.stdout


def test_a_comparison_names_a_q8_cache(command, profile):
    (plain, _), (small, _) = profile("plain"), profile("small", "--kv-cache", "q8")
    lines = command("ringmill", "report", small, "--against", plain).stdout.splitlines()
    before, after = (line for line in lines if line.startswith(("before:", "after:")))
    assert lines[1] == "Settings that differ: kv_cache f16 -> q8"
    assert "KV cache" not in before and "a q8 KV cache" in after


def test_a_slowed_kernel_leads_the_comparison_and_fails_the_gate(command, profile, monkeypatch):
    fast, _ = profile("fast")
    slow_attention(monkeypatch, 20_000_000)
    slow, _ = profile("slow")
    for folder in (fast, slow):
        set_lost(folder, 0)  # other tests share the cores
    assert " ms goes to Attention" in command("ringmill", "report", slow).stdout.split("1. ")[1].splitlines()[0]

    worse = command("ringmill", "report", slow, "--against", fast, "--fail-over", 50)
    assert re.match(r"\+\S+ ms per token .*slower.*\n.*: none\nLargest change: Attention, \+", worse.stdout)
    assert worse.returncode == 3
    assert "slower" in worse.stderr

    better = command("ringmill", "report", fast, "--against", slow, "--fail-over", 50)
    assert re.match(r"-\S+ ms per token .*faster.*\n.*: none\nLargest change: Attention, -", better.stdout)
    assert better.returncode == 0
    name, predicted, gained, *_ = better.stdout.split("earlier loss")[1].splitlines()[2].split()
    assert name == "Attention" and min(float(predicted), float(gained)) > 39  # two layers


def test_a_kernel_slowed_in_a_later_case_leads_too(command, tiny, tmp_path):
    flags = "--prompt-tokens", 8, "--new-tokens", 9, "--profile"
    command("decode-bench", tiny(), "--users", "1,2", *flags, tmp_path / "before")
    after = shutil.copytree(tmp_path / "before", tmp_path / "after")
    assert "No op or part" in command("ringmill", "report", after, "--against", tmp_path / "before").stdout
    rows = kernels(after)
    with (after / "ops.csv").open("w", newline="", encoding="utf-8-sig") as file:  # as a spreadsheet might save it
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(r | {KERNEL: "1,5E+07"} if (r["NAME"], r["ROWS"]) == ("Rope", "2") else r for r in rows)
    first = command("ringmill", "report", after, "--against", tmp_path / "before").stdout.splitlines()[3]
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


def test_an_adapters_products_are_counted_in_their_layers(profile, tiny, tmp_path):
    write_adapter(tiny(), tmp_path / "adapter", target_modules=["q_proj"], r=4)
    folder, _ = profile("dump", "--lora", f"a={tmp_path / 'adapter'}", model="llama")
    rows = [row for row in kernels(folder, "decode") if row["OP CODE"] == "LowRank"]
    assert [row["LAYER"] for row in rows] == ["0", "1"] * STEPS
    each = 4 * (COMMON["hidden_size"] + COMMON["num_attention_heads"] * COMMON["head_dim"])
    assert {int(row["FLOPS"]) for row in rows} == {2 * 3 * each}
