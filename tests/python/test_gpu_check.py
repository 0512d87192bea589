"""`make gpu-check` on the simulator, with stand-ins for NVIDIA's tools."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import weightcast

SOURCE = Path(__file__).parents[2] / "bench/gpu"
BUILD = Path(weightcast._native.__file__).parents[2]

# Each passes over the options that it knows, refuses any other, and runs the program.
TOOL = """
while [ $# -gt 0 ]; do
    case $1 in
    {flags}) shift ;;
    {options}) shift 2 ;;
    -*) echo "unknown option $1"; exit 2 ;;
    *) break ;;
    esac
done
case $1 in
*_bench_sim) "$@" || exit ;;
*.nsys-rep) ;;
*) test -x "$1" || exit ;;
esac
echo '{says}'
"""
TOOLS = {
    "compute-sanitizer": TOOL.format(
        flags="--",
        options="--tool|--target-processes|--report-api-errors|--error-exitcode",
        says="========= ERROR SUMMARY: 0 errors",
    ),
    "nsys": TOOL.format(
        flags="profile|stats|--trace=*|--sample=*|--cpuctxsw=*|--force-*=true|--output=*|--report=*",
        options="--",
        says="12.5 weightcast:publish weightcast:pull wc_copy_kernel",
    ),
    "ncu": TOOL.format(
        flags="--force-overwrite",
        options="--kernel-name|--launch-skip|--launch-count|--clock-control|--section|--export|--page",
        says="wc_copy_kernel 12.5 us",
    ),
}


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(SOURCE)
    return importlib.import_module


@pytest.fixture
def stub(tmp_path):
    """Puts a shell script first on the PATH of `check`."""

    def write(name, text):
        path = tmp_path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    return write


@pytest.fixture
def check(tmp_path):
    """Runs the script, and gives its exit status, its report, and each step's (result, note)."""

    def run(*arguments, **environment):
        output = tmp_path / "the report"
        environment["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        command = [sys.executable, SOURCE / "check.py", "--output", output, *arguments]
        status = subprocess.run(command, env=os.environ | environment, check=False).returncode
        text = (output / "report.md").read_text()
        rows = re.findall(
            r"^\| (.*) \| (ok|skipped|failed|timed out) \| .* \| (.*) \|$", text, re.M
        )
        return status, text, {name: (result, note) for name, result, note in rows}

    return run


@pytest.fixture
def simulate(check):
    if not (BUILD / "bench/gpu/gpu_bench_sim").exists():
        pytest.skip("this build has no simulator")
    return lambda *arguments, **options: check(
        "--simulator", "--build", BUILD, *arguments, **options
    )


def test_every_step_runs_on_the_simulator_and_no_time_is_reported(simulate, stub, module):
    for name, text in TOOLS.items():
        stub(name, text)
    # The two suites have runs of their own: list the one, and take one test of the other.
    stub("ctest", 'PATH=${PATH#*:} exec ctest "$@" --show-only')
    status, text, steps = simulate(PYTEST_ADDOPTS="-k test_a_host_actor_reads_a_mirror")
    assert status == 0, text
    assert [name for name, (result, _) in steps.items() if result != "ok"] == ["probe own_handle"]
    assert {"fold", "C tests", "memcheck kernels", "nsys stats", "ncu"} < steps.keys()
    assert steps["Python tests"][1].startswith("1 passed")
    for title, _ in module("report").SECTIONS.values():
        assert f"## {title}" in text
    assert len(re.findall(r"^\| policy \|.* \| 0 \|$", text, re.M)) == 3 + 4
    assert "| 1 | cuStreamWriteValue64 | 5 | not measured | not measured |" in text
    assert text.count("not judged") == 4
    assert not re.search(r"\d\.\d", text.partition("## Steps")[2])


def test_every_probe_is_run(module):
    sources = "".join(path.read_text() for path in SOURCE.glob("probe_*.c"))
    assert set(re.findall(r"^TEST\((\w+)\)", sources, re.M)) == set(module("check").PROBES)


def test_a_probe_reports_what_it_saw(simulate):
    status, text, _ = simulate(
        "--only", "probes", GPUSIM_ORPHAN_FAULTS="1", GPUSIM_NO_READ_ONLY="1"
    )
    assert status == 0, text
    assert "| Read it once the exporter is killed | cudaErrorIllegalAddress (700) |" in text
    assert "| Register a read-only mapping with that flag | cudaErrorNotSupported (801) |" in text


def test_a_barred_tool_is_skipped_and_a_blind_one_fails(simulate, stub):
    stub("ncu", "echo '==ERROR== ERR_NVGPUCTRPERM - The user does not have permission'; exit 1")
    stub("nsys", "echo publish pull")
    status, _, steps = simulate("--only", "ncu", "--only", "nsys")
    assert status == 1
    assert steps["ncu"] == ("skipped", "this user may not read the GPU's counters")
    assert steps["nsys stats"] == ("failed", "its output lacks wc_copy_kernel")


def test_a_missing_tool_or_module_is_a_skip_with_the_reason(module, tmp_path):
    options = argparse.Namespace(output=tmp_path, build=tmp_path, simulator=False)
    check = module("check").Check(options)
    check.run_tool("tool", 1, ["no-such-tool"])
    check.run_python("module", 1, [], ["no_such_module"], "python")
    assert [(step.result, step.note) for step in check.steps] == [
        ("skipped", "no-such-tool is not installed"),
        ("skipped", f"{sys.executable} has no no_such_module"),
    ]


def test_without_a_gpu_nothing_is_built(check, stub, tmp_path):
    stub("nvidia-smi", "echo No devices were found; exit 6")
    status, text, steps = check("--build", tmp_path / "build")
    assert (status, steps) == (1, {"nvidia-smi": ("failed", "exit status 6")})
    assert "No devices were found" in text


@pytest.mark.parametrize(
    ("speed", "thread_us", "wrong", "verdicts"),
    [
        (0.9, 15, 0, ["met", "met"]),
        (0.899, 15.1, 0, ["missed", "missed"]),
        (1, 1, 1, ["missed", "missed"]),
    ],
)
def test_the_build_is_for_the_gpu_and_targets_are_judged(
    check, stub, tmp_path, speed, thread_us, wrong, verdicts
):
    stub("nvidia-smi", "echo compute_cap, name; echo 8.6, One; echo 8.6, Two; echo 12.0, Newer")
    nvcc = stub("nvcc", "echo sm_80; echo sm_86; echo sm_90")
    stub("cmake", f'echo "$@" >> {tmp_path}/cmake.txt')
    row = '{"table":"copies","model":"%s","what":"publish","speed":%s,"thread_us":%s,"wrong":%s}'
    rows = "\n".join(row % (model, speed, thread_us, wrong) for model in ("policy", "gpt2"))
    (tmp_path / "bench/gpu").mkdir(parents=True)
    stub("gpu_bench", f"[ $1 = hardware ] || echo '{rows}'").rename(
        tmp_path / "bench/gpu/gpu_bench"
    )
    status, text, steps = check("--build", tmp_path, "--only", "benchmark", CUDACXX=str(nvcc))
    assert "-DCMAKE_CUDA_ARCHITECTURES=86-real;90-virtual " in (tmp_path / "cmake.txt").read_text()
    assert re.findall(r"\| (met|missed) \|", text) == verdicts
    assert status == ("missed" in verdicts)
    assert steps["benchmark"] == (("failed", "2 wrong elements") if wrong else ("ok", ""))


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_a_hang_costs_one_step_and_leaves_no_process(module, tmp_path):
    runner = module("steps").Runner(tmp_path, budget=600)
    hung = runner.run("hang", 0.1, ["sleep", 600])
    # Job control gives the sleeper a process group of its own.
    left = runner.run("leave", 120, ["bash", "-mc", """sleep 600 & echo '{"table":'$!'}'"""])
    assert (hung.result, left.result) == ("timed out", "ok")
    deadline = time.monotonic() + 120
    while is_running(left.rows[0]["table"]):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    runner.deadline = 0
    assert runner.run("late", 1, ["true"]).note == "earlier steps used up the time"


def test_each_way_carries_mixed_dtypes_and_a_wrong_element_is_counted(module):
    ways = module("ways")
    shapes = [("float32", [3, 5]), ("int64", []), ("float32", [17])]
    learner, actor = (ways.Weights.zeros(shapes, torch.device("cpu")) for _ in range(2))
    for generation, kind in enumerate(ways.WAYS.values(), start=1):
        sender = kind(learner)
        receiver = kind(actor, sender.link)
        learner.fill(generation)
        assert actor.count_wrong(generation) == 33
        sender.send()
        receiver.receive()
        assert actor.count_wrong(generation) == 0
        receiver.close()
        sender.close()
