"""The comparison with peers runs, and its checks and verdicts can fail. No time is judged."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tables
import weightcast

COMPARE = Path(__file__).parents[2] / "bench" / "compare.py"


@pytest.mark.heavy
def test_every_contender_delivers_every_element(tmp_path):
    options = ["--model", "policy", "--actors", "1", "2", "--seconds", "0.1", "--out", tmp_path]
    options += ["--busy-actors", "2"]
    run = subprocess.run([sys.executable, COMPARE, *options], stdout=subprocess.PIPE, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    without_ray = any(line.startswith("Ray") for line in results["left_out"])
    assert len(results["delivery"]) == 2 * (9 if without_ray else 11)
    for row in results["delivery"]:
        assert row["wrong"] == 0 and row["checks"] >= row["samples"] >= 2
        assert 0 < row["latency_p50_us"] <= row["latency_p99_us"]
    ours = results["contention"][0]
    assert (ours["slots_at_rest"], ours["slot_wait_ns"], ours["wrong"]) == (2, 0, 0)
    assert [(row["model"], row["wrong"]) for row in results["pulls"]] == [("policy", 0)]
    assert run.stdout == (tmp_path / "results.md").read_bytes()
    assert b"NOT MEASURED" not in run.stdout
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_stale_and_torn_weights_are_counted():
    torch = pytest.importorskip("torch")
    from networks import Block, layout_of

    module = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300))
    block = Block(layout_of(module))
    block.lend_to(module)
    block.fill(7)
    assert block.count_wrong(7) == block.count_wrong() == 0
    assert block.count_wrong(8) == sum(t.numel() for t in module.state_dict().values())
    module[0].bias.data += 1
    module[1].num_batches_tracked += 1
    assert block.count_wrong(7) == 301


@pytest.mark.parametrize(("ratio", "verdict"), [(1.01, "MET"), (0.99, "MISSED")])
def test_one_faster_peer_misses_the_target_but_the_limit_does_not(ratio, verdict):
    ratios = {"weightcast": 1, "UniLab": 3, "Gloo": ratio, tables.LIMIT: 0.5}
    cell = {"model": "policy", "actors": 1, "copies": True}
    rows = [cell | {"contender": who, "latency_over_ours": r} for who, r in ratios.items()]
    line = tables.speed_verdict(rows, copies=True)
    assert line.startswith(verdict) and f"Gloo {ratio}" in line
    assert tables.speed_verdict(rows, copies=False).startswith("NOT MEASURED")


@pytest.mark.parametrize(("ratio", "verdict"), [(0.019, "MET"), (0.021, "MISSED")])
def test_a_pull_of_gpt2_without_a_copy_has_its_own_target(ratio, verdict):
    row = {"model": "gpt2", "pull": {"ratio": ratio}, "with_forward": {"ratio": 1.01}}
    lines = [line.partition(":")[0] for line in tables.pull_verdicts([row])]
    assert lines == ["MET", verdict, "MISSED"]


@pytest.mark.heavy
def test_the_benchmark_of_weights_runs_against_a_second_build():
    script, build = COMPARE.with_name("weight_sync.py"), Path(weightcast.__file__).parents[1]
    options = ["--model", "policy", "--rounds", "1", "--against", build]
    output = subprocess.check_output([sys.executable, script, *options], text=True)
    assert [line[2:26].strip() for line in output.splitlines()[-3:]] == [
        "weightcast",
        "weightcast, modules",
        "weightcast, copy=False",
    ]


@pytest.mark.heavy
def test_the_benchmark_of_weights_times_quarters():
    script = COMPARE.with_name("weight_sync.py")
    options = ["--model", "policy", "--rounds", "1", "--regions"]
    output = subprocess.check_output([sys.executable, script, *options], text=True)
    assert [line[2:26].strip() for line in output.splitlines()[-3:]] == [
        "the whole",
        "a quarter by rows",
        "a quarter by columns",
    ]


@pytest.mark.heavy
def test_the_benchmark_of_trees_gives_three_verdicts():
    command = [sys.executable, COMPARE.with_name("trees.py"), "--model", "policy", "--rounds", "1"]
    assert subprocess.check_output(command, text=True).count("(at most ") == 3


@pytest.mark.heavy
def test_each_case_of_the_interfaces_runs_and_checks_its_result():
    import interfaces

    def run(module):
        command = [sys.executable, interfaces.__file__, "--rounds", "1", "--only", module]
        return subprocess.check_output(command, text=True).splitlines()[2:]

    with ThreadPoolExecutor(2) as pool:
        for lines in pool.map(run, interfaces.MODULES):
            assert lines and all(line.count(" | ") == len(interfaces.HEAD) - 1 for line in lines)


@pytest.mark.heavy
def test_a_real_training_step_makes_a_patch_of_the_promised_size(tmp_path):
    from safetensors.torch import save_file

    import learners

    program = Path(weightcast.__file__).parents[2] / "bench" / "bench_patch"
    if not program.exists():
        pytest.skip("bench_patch needs a build with zstd")
    base, result = tmp_path / "base", tmp_path / "result"

    def rows(learner):
        save_file(learner.published(), base)
        learner.learn()
        save_file(learner.published(), result)
        output = subprocess.check_output([program, base, result], text=True)
        return [[float(x.rstrip("%")) for x in row[20:].split()] for row in output.splitlines()[2:]]

    (share, bytes_per_change, *_), *rivals = rows(learners.LanguageModel())
    assert 0.5 < share < 0.8 and bytes_per_change <= 0.9
    assert min(rival[2] for rival in rivals) >= 1.9
    assert rows(learners.Policy())[0][0] <= 70
