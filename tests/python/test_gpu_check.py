"""`make gpu-check` on the simulator, with stand-ins for NVIDIA's tools."""

import argparse
import contextlib
import importlib
import itertools
import os
import queue
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import weightcast

SOURCE = Path(__file__).parents[2] / "bench/gpu"
BUILD = Path(weightcast._native.__file__).parents[2]

POLICY = '{"table":"copies","model":"policy","what":"publish","thread_us":12,"wrong":0}'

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
*_kernels_sim) [ $# = 1 ] || "$@" || exit ;;
*.nsys-rep) ;;
*) test -x "$1" || exit ;;
esac
echo '{says}'
"""
TOOLS = {
    "compute-sanitizer": TOOL.format(
        flags="--",
        options="--tool|--target-processes|--report-api-errors|--error-exitcode",
        says="ERROR SUMMARY: 0 errors RACECHECK SUMMARY: 0 hazards",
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
def output(tmp_path):
    return tmp_path / "the report"


@pytest.fixture
def check(tmp_path, output):
    """Runs the script, and gives its exit status, its report, and each step's (result, note).

    Its PATH has the stubs and the few programs that they use: no make, and no tool of NVIDIA's.
    """
    (tmp_path / "base").mkdir()
    for name in ("ctest", "sleep", "touch"):
        (tmp_path / "base" / name).symlink_to(shutil.which(name))

    def run(*arguments, output=output, source=SOURCE, **environment):
        environment["PATH"] = f"{tmp_path / 'bin'}:{tmp_path / 'base'}"
        environment |= {"TMPDIR": str(tmp_path), "WEIGHTCAST_DIR": shared}  # for what a kill leaves
        command = [sys.executable, source / "check.py", "--output", output, "--budget", "9000"]
        done = subprocess.run([*command, *arguments], env=os.environ | environment, check=False)
        assert sorted(os.listdir(output)) == ["logs.tar.gz", "report.md"]
        text = (output / "report.md").read_text()
        rows = re.findall(
            r"^\| (.*) \| (ok|skipped|failed|timed out|cut short) \| .* \| (.*) \|$", text, re.M
        )
        return done.returncode, text, {name: (result, note) for name, result, note in rows}

    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        yield run


@pytest.fixture
def simulate(check, tmp_path):
    """Its build folder is made of links, so that no test goes on from the check of another."""
    if not (BUILD / "bench/gpu/gpu_bench_sim").exists():
        pytest.skip("this build has no simulator")
    build = tmp_path / "linked"
    build.mkdir()
    for name in {*os.listdir(BUILD)} - {"progress", "Testing"}:
        (build / name).symlink_to(BUILD / name)
    return lambda *arguments, **options: check(
        "--simulator", "--build", build, *arguments, **options
    )


@pytest.fixture
def machine(stub, tmp_path, monkeypatch):
    """Stubs for a machine with a GPU, on which every command succeeds. Gives the build folder."""
    stub("nvidia-smi", "echo compute_cap, uuid; echo 9.0, GPU-1")
    stub("cmake", "")
    monkeypatch.setenv("CUDACXX", str(stub("nvcc", "echo sm_90")))
    (tmp_path / "build/bench/gpu").mkdir(parents=True)
    for name in ("gpu_bench", "gpu_fold", "gpu_probe"):
        (tmp_path / "build/bench/gpu" / name).symlink_to(stub(name, ""))
    return tmp_path / "build"


def only(*parts):
    return [word for part in parts for word in ("--only", part)]


def archived(output):
    with tarfile.open(output / "logs.tar.gz") as archive:
        return {Path(f.name).name: archive.extractfile(f).read() for f in archive if f.isfile()}


def test_the_steps_run_on_the_simulator_and_no_time_is_reported(simulate, stub, module, output):
    for name, text in TOOLS.items():
        stub(name, text)
    # The two suites have runs of their own: list the one, and take one test of the other.
    stub("ctest", 'PATH=${PATH#*:} exec ctest "$@" --show-only')
    parts = module("check").PARTS.keys() - {"example", "frameworks"}  # which have tests below
    status, text, steps = simulate(
        *only(*parts), PYTEST_ADDOPTS="-k test_a_host_actor_reads_a_mirror"
    )
    assert status == 0, text
    assert [name for name, (result, _) in steps.items() if result != "ok"] == [
        f"probe {name}"
        for name in ("own_handle", "vmm_creator_killed", "vmm_read_only", "vmm_remapped")
    ]
    assert {"fold", "C tests", "memcheck kernels", "nsys stats", "ncu", "soak"} < steps.keys()
    assert steps["Python tests"][1].startswith("1 passed")
    for title, _ in module("report").SECTIONS.values():
        assert f"## {title}" in text
    right = set(re.findall(r"^\| policy \| (.*?) \|.* \| 0 \|$", text, re.M))
    assert {"publish", "pull", "pull, host slots", *module("contenders").WAYS} < right
    assert sum(what.startswith("kernel alone") for what in right) > 2
    assert "| 1 | cuStreamWriteValue64 | 5 | not measured | not measured |" in text
    assert "| relay, two ranks | The mirror, after rank 0 was killed | 0 |" in text
    assert text.count("not judged") == 7
    assert not re.search(r"\d\.\d", text.partition("## Steps")[2])
    logs = archived(output)
    assert sum(name.endswith(".log") for name in logs) == len(steps)
    assert b"soak.sim" in logs["soak.log"]
    assert b"soak.sim" not in logs["C-tests.log"]


@pytest.mark.heavy
def test_jax_is_checked_and_what_cannot_be_had_is_skipped(simulate):
    status, text, steps = simulate(*only("frameworks"))
    assert status == 0, text
    assert len(re.findall(r"^\| JAX \|.* \| 0 \|$", text, re.M)) == 3
    assert steps["CuPy"][0] == "skipped"


@pytest.fixture
def empty_cache(tmp_path):
    return {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}


@pytest.fixture
def shadow(tmp_path):
    """Gives the environment in which the modules named have these texts."""

    def write(**modules):
        (tmp_path / "modules").mkdir(exist_ok=True)
        for name, text in modules.items():
            (tmp_path / "modules" / f"{name}.py").write_text(text)
        return {"PYTHONPATH": str(tmp_path / "modules")}

    return write


@pytest.mark.heavy
def test_the_main_job_needs_only_pytorch_and_numpy(simulate, shadow):
    absent = ("timm", "torchvision", "huggingface_hub", "safetensors")
    environment = shadow(**dict.fromkeys(absent, "raise ModuleNotFoundError"))
    status, text, steps = simulate(*only("example"), **environment)
    assert status == 0, text
    assert "; weights: seeded random" in steps["example"][1]


@pytest.mark.heavy
def test_without_a_checkpoint_the_main_job_runs_on_the_simulated_gpu(simulate, gpu, empty_cache):
    status, text, steps = simulate(*only("example"), **empty_cache)
    assert status == 0, text
    assert steps["example"][1].startswith("route cuda; weights: seeded random")


@pytest.mark.heavy
def test_a_main_job_that_falls_back_from_cuda_ipc_has_failed(simulate, gpu):
    status, _, steps = simulate(*only("example"), GPUSIM_IPC_REFUSED="1")
    assert (status, steps["example"]) == (1, ("failed", "route host-mirror, not cuda"))


@pytest.mark.heavy
def test_the_main_job_takes_the_checkpoint_once_it_is_there(simulate):
    from huggingface_hub import hf_hub_download

    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    status, text, steps = simulate(*only("example"))
    assert status == 0, text
    assert steps["example"][1].endswith("; weights: timm/resnet18.a1_in1k")


@pytest.mark.parametrize("lacking", ["Python.h", "cannot use the GPU"])
def test_a_skipped_main_job_is_a_failure(check, machine, shadow, lacking):
    if lacking != "Python.h":
        (machine / "python/weightcast").mkdir(parents=True)
        (machine / "python/weightcast/_native.abi3.so").touch()
    environment = shadow(torch="print('PyTorch without CUDA'); raise SystemExit")
    status, _, steps = check("--build", machine, *only("example"), **environment)
    assert (status, steps["example"][0]) == (1, "failed")
    assert lacking in steps["example"][1]


def test_the_checks_for_cupy_pass_with_numpy_in_its_place():
    command = [sys.executable, SOURCE / "frameworks.py", "numpy", "--device", "cpu"]
    assert subprocess.check_output(command, text=True).count('"wrong": 0}') == 4


def test_the_shares_of_all_steps_fit_the_budget(module):
    check = module("check")
    shares = [share for part in check.PARTS.values() for share in part.shares.values()]
    assert sum(shares) <= check.BUDGET_SECONDS < 600


@pytest.fixture
def clock(module, monkeypatch):
    """Makes every command take the seconds that are its first word, on a clock of the test's."""
    now = [0]

    def execute(command, limit, *_):
        now[0] += min(float(command[0]), limit)
        return 0 if float(command[0]) <= limit else None

    monkeypatch.setattr(module("steps"), "execute", execute)
    monkeypatch.setattr(module("steps"), "time", argparse.Namespace(monotonic=lambda: now[0]))
    return now


def test_a_step_gets_what_others_left_over_but_no_later_steps_share(module, tmp_path, clock):
    steps, shares = module("steps"), {"skipped": 50, "a": 10, "b": 40, "c": 20}

    def call(earlier):
        plan = {name: steps.Allowance(share, 3 * share) for name, share in shares.items()}
        runner = steps.Runner(tmp_path, plan, budget=120)
        runner.resume(earlier)
        runner.add("skipped", "skipped")
        with contextlib.suppress(steps.OutOfTimeError):
            for name in "abc":
                runner.run(name, ["inf"])
        return list(runner.steps.values())

    def outcomes(found):
        return [(step.result, step.seconds) for step in found if step.name != "skipped"]

    first = call([])
    assert outcomes(first) == [("timed out", 30), ("cut short", 70), ("cut short", 20)]
    assert outcomes(call(first)) == [("timed out", 30), ("timed out", 120)]
    assert clock == [240]


def test_a_cold_machine_costs_the_last_steps_their_turn_and_not_the_first(module, tmp_path, clock):
    check = module("check")
    options = argparse.Namespace(simulator=False, budget=check.BUDGET_SECONDS)
    runner = check.Runner(tmp_path, check.make_plan(check.PARTS.values(), options), options.budget)
    seconds = {"nvidia-smi": 45, "nvcc": 20, "configure": 90, "build": 240, "hardware": 20}
    seconds |= {"PyTorch": 60, "example": 70, "benchmark": 25}
    assert {runner.run(name, [seconds[name]]).result for name in seconds} == {"ok"}
    with pytest.raises(check.OutOfTimeError):
        runner.run("Python benchmark", [1])


def test_a_smaller_budget_does_not_shorten_the_preparation(check, machine, stub):
    stub("nvidia-smi", "sleep 2; echo 9.0, GPU-1")
    _, _, steps = check("--build", machine, *only("fold"), "--budget", "60")
    assert steps["nvidia-smi"] == ("ok", "")


@pytest.fixture
def interrupted(check, machine, stub, tmp_path):
    """Runs a benchmark, a fold that is first told how to end the call, and a probe."""
    stub("gpu_bench", f"""[ $1 = hardware ] || {{ echo >> {tmp_path}/runs; echo '{POLICY}'; }}""")

    def call(ending, *arguments, **options):
        stub("gpu_fold", ending)
        parts = only("benchmark", "fold", "ncu")
        status, text, steps = check("--build", machine, *parts, *arguments, **options)
        return status, text, steps, (tmp_path / "runs").read_text().count("\n")

    stub("ncu", "echo wc_copy_kernel")
    return call


@pytest.mark.parametrize("ending", ["budget", "TERM", "KILL"])
def test_a_second_call_goes_on_where_the_first_ended(interrupted, tmp_path, output, ending):
    sleeper = f"sleep 600 & echo $! > {tmp_path}/pid"
    if ending == "budget":
        status, text, steps, _ = interrupted(f"{sleeper}; wait", "--budget", "4")
    else:
        status, text, steps, _ = interrupted(f"{sleeper}; kill -{ending} $PPID; wait")
    assert status == (-9 if ending == "KILL" else 1)
    assert (steps["benchmark"][0], steps["fold"][0]) == ("ok", "cut short")
    assert "- Not reached: ncu" in text
    assert b'"what":"publish"' in archived(output)["benchmark.log"]
    await_end((tmp_path / "pid").read_text().strip())

    shutil.rmtree(output)
    status, text, steps, runs = interrupted("", output=tmp_path / "second")
    assert (status, runs) == (0, 1), text
    assert steps["benchmark"] == steps["fold"] == steps["ncu"] == ("ok", "")
    assert "| From an earlier call | benchmark |" in text
    assert "| 12.000 | met |" in text
    assert {"benchmark.log", "fold.log", "configure.log"} < archived(tmp_path / "second").keys()

    status, text, _, runs = interrupted("")
    assert (status, runs) == (0, 2)
    assert "earlier call" not in text


def test_a_call_that_cannot_prepare_loses_nothing_of_the_one_before(interrupted, stub):
    interrupted("kill $PPID; sleep 600")
    stub("cmake", "kill $PPID; sleep 600")
    assert interrupted("")[2]["configure"][0] == "cut short"
    stub("cmake", "")
    assert interrupted("")[::3] == (0, 1)


@pytest.mark.parametrize("change", ["dates", "load", "source", "parts", "GPU", "visible GPUs"])
def test_results_are_reused_only_for_the_same_sources_options_and_gpu(
    interrupted, stub, tmp_path, change
):
    source = shutil.copytree(SOURCE, tmp_path / "copy/bench/gpu")
    stub("nvidia-smi", "echo 9.0, H100, GPU-1, 580.1, 0 MiB")
    interrupted("kill $PPID; sleep 600", source=source, CUDA_VISIBLE_DEVICES="0")
    (source / "copy.c").write_text((source / "copy.c").read_text() + "\n" * (change == "source"))
    uuid, used = 2 if change == "GPU" else 1, 7 if change == "load" else 0
    stub("nvidia-smi", f"echo 9.0, H100, GPU-{uuid}, 580.1, {used} MiB")
    parts = only("latency") if change == "parts" else []
    visible = "1" if change == "visible GPUs" else "0"
    status, _, _, runs = interrupted("", *parts, source=source, CUDA_VISIBLE_DEVICES=visible)
    assert (status, runs) == (0, 1 if change in ("dates", "load") else 2)


def test_a_relay_that_fails_fails_the_check(check, stub, tmp_path):
    for path, text in {
        "bench/gpu/gpu_bench_sim": "",
        "tests/cli/weightcast_cli_sim": "echo 'warning  relay              rank 1 died'",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        stub("program", text).rename(tmp_path / path)
    status, _, steps = check("--simulator", "--build", tmp_path, *only("doctor"))
    assert (status, steps["doctor"]) == (1, ("failed", "its relay failed: rank 1 died"))


def test_every_probe_is_run(module):
    sources = "".join(path.read_text() for path in SOURCE.glob("probe_*.c"))
    assert set(re.findall(r"^TEST\((\w+)\)", sources, re.M)) == {*module("check").PROBES, "latency"}


def test_a_probe_reports_what_it_saw(simulate):
    status, text, _ = simulate(
        "--only", "probes", GPUSIM_ORPHAN_FAULTS="1", GPUSIM_NO_READ_ONLY="1"
    )
    assert status == 0, text
    assert "| Read it once the exporter is killed | cudaErrorIllegalAddress (700) |" in text
    assert "| Register a read-only mapping with that flag | cudaErrorNotSupported (801) |" in text
    waits = dict(re.findall(r"(\w+) waits for another thread's kernel \| (yes|no) \|", text))
    assert (waits.pop("function"), waits.pop("cudaDeviceSynchronize")) == ("no", "yes")
    assert waits.keys() == {
        "cudaFree",
        "cudaIpcCloseMemHandle",
        "cudaHostRegister",
        "cudaHostUnregister",
    }
    assert "| cudaHostRegister of 1 MiB, with the GPU idle | not measured |" in text


def test_racecheck_runs_the_tile_tests_and_a_warning_fails_it(simulate, stub, output):
    warning = "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"
    stub("compute-sanitizer", f"echo 'ERROR SUMMARY: 0 errors; 2 passed; {warning}'")
    status, _, steps = simulate(*only("sanitizer"))
    assert (status, steps["memcheck kernels"]) == (1, ("ok", ""))
    assert steps["racecheck tiles"] == ("failed", "its output lacks RACECHECK SUMMARY: 0 hazards")
    assert re.search(rb"--tool racecheck .* transposed_", archived(output)["racecheck-tiles.log"])


def test_the_c_tests_on_a_gpu_include_the_suites_of_the_channel_and_of_nccl(simulate, tmp_path):
    command = ["ctest", "--test-dir", tmp_path / "linked", "--show-only", "-L", "gpu"]
    assert {"channel_gpu.gpu", "relay_nccl.gpu"} < {
        *subprocess.check_output(command, text=True).split()
    }


def test_a_barred_tool_is_skipped_and_a_blind_one_fails(simulate, stub):
    stub("ncu", "echo '==ERROR== ERR_NVGPUCTRPERM - The user does not have permission'; exit 1")
    stub("nsys", "echo publish pull")
    status, _, steps = simulate("--only", "ncu", "--only", "nsys")
    assert status == 1
    assert steps["ncu"] == ("skipped", "this user may not read the GPU's counters")
    assert steps["nsys stats"] == ("failed", "its output lacks wc_copy_kernel")


def test_tools_that_refuse_the_device_are_skipped_and_nsys_is_found_in_ncus_folder(
    simulate, stub, tmp_path, output
):
    """The messages are those of the tools under gVisor."""
    stub("compute-sanitizer", "echo '========= Error: Device not supported.'; exit 1")
    nsight = tmp_path / "nsight"
    (nsight / "host/target-linux-x64").mkdir(parents=True)
    ncu = stub(
        "ncu", "echo '==ERROR== Failed to initialize the profiler: LibraryNotLoaded.'; exit 9"
    )
    ncu.symlink_to(ncu.rename(nsight / "ncu"))
    nsys = 'for w; do case $w in --output=*) w=${w#*=}; touch "${w%.*}.qdstrm"; esac; done'
    stub("nsys", nsys).rename(nsight / "host/target-linux-x64/nsys")
    status, text, steps = simulate(*only("ncu", "sanitizer", "nsys"), CUDACXX=str(stub("nvcc", "")))
    assert status == 0, text
    assert steps["ncu"] == ("skipped", "the profiler cannot start on this machine")
    assert steps["memcheck kernels"] == ("skipped", "the sanitizer refuses this device")
    assert steps["nsys"] == ("ok", "")
    assert "lacks its importer" in steps["nsys stats"][1]
    assert "timeline.qdstrm" in archived(output)


def test_a_missing_tool_or_module_is_a_skip_with_the_reason(module, tmp_path, output):
    output.mkdir()
    options = argparse.Namespace(output=output, build=tmp_path, simulator=False, only=[], budget=9)
    (tmp_path / "logs").mkdir()
    check = module("check").Check(options, tmp_path / "logs")
    check.run_tool("tool", ["no-such-tool"])
    check.run_python("module", [], ["no_such_module"])
    assert [(step.result, step.note) for step in check.steps.values()] == [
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
    stub("ninja", "")
    stub(
        "cmake",
        f'echo "$CMAKE_GENERATOR" "$@" >> {tmp_path}/cmake.txt; touch {tmp_path}/build.ninja',
    )
    row = '{"table":"copies","model":"%s","what":"publish","speed":%s,"thread_us":%s,"wrong":%s}'
    rows = "\n".join(row % (model, speed, thread_us, wrong) for model in ("policy", "gpt2"))
    (tmp_path / "bench/gpu").mkdir(parents=True)
    stub("gpu_bench", f"[ $1 = hardware ] || echo '{rows}'").rename(
        tmp_path / "bench/gpu/gpu_bench"
    )
    status, text, steps = check("--build", tmp_path, "--only", "benchmark", CUDACXX=str(nvcc))
    configure, build = (tmp_path / "cmake.txt").read_text().splitlines()
    assert "-DCMAKE_CUDA_ARCHITECTURES=86-real;90-virtual " in configure
    assert configure.startswith("Ninja ")
    assert build.endswith(" -- -k 0")
    assert re.findall(r"\| (met|missed) \|", text) == verdicts
    assert status == ("missed" in verdicts)
    assert steps["benchmark"] == (("failed", "2 wrong elements") if wrong else ("ok", ""))


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def await_end(pid):
    deadline = time.monotonic() + 120
    while is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_hang_costs_one_step_and_leaves_no_process(module, tmp_path):
    steps = module("steps")
    plan = {"hang": steps.Allowance(0.03, 0.09), "leave": steps.Allowance(120, 360)}
    runner = steps.Runner(tmp_path, plan, budget=600)
    hung = runner.run("hang", ["sleep", 600])
    # Job control gives the sleeper a process group of its own.
    left = runner.run("leave", ["bash", "-mc", """sleep 600 & echo '{"table":'$!'}'"""])
    assert (hung.result, left.result) == ("timed out", "ok")
    await_end(left.rows[0]["table"])


SHAPES = [("float32", [3, 5]), ("int64", []), ("float32", [16]), ("float16", [2, 3])]


def test_each_way_carries_mixed_dtypes_and_a_wrong_element_is_counted(module):
    ways = module("ways")
    with ways.start_actor() as pipe:
        ends = {label: kind(SHAPES, "cpu", pipe) for label, kind in ways.WAYS.items()}
        ways.ask(pipe, "open", SHAPES, "cpu", {label: end.link for label, end in ends.items()})
        for (label, end), generation in itertools.product(ends.items(), (1, 2)):
            end.fill(generation)
            assert ways.ask(pipe, "count_wrong", label, generation) == 38
            ways.update(label, end)
            assert ways.ask(pipe, "count_wrong", label, generation) == 0
        ways.ask(pipe, "close")
        for end in ends.values():
            end.close()


@pytest.mark.parametrize(("kind", "handles"), [("TensorHandles", 4), ("BucketHandle", 1)])
def test_a_handle_way_exports_anew_and_lets_the_learner_go_only_when_that_is_safe(
    module, monkeypatch, kind, handles
):
    """The actor is late, and the learner overwrites its weights as soon as it may."""
    contenders, exported = module("contenders"), []

    def export(tensor):
        exported.append(tensor.untyped_storage().data_ptr())
        return torch.Tensor.detach, (tensor,)

    def train():
        learner.send()
        learner.fill(9)

    monkeypatch.setattr(contenders, "reduce_tensor", export)
    there, back = queue.Queue(), queue.Queue()
    near = argparse.Namespace(send=there.put, recv_bytes=back.get)
    far = argparse.Namespace(recv=there.get, send_bytes=back.put)
    learner = getattr(contenders, kind)(SHAPES, "cpu", near)
    actor = getattr(contenders, kind)(SHAPES, "cpu", far, learner.link)
    for generation in (1, 2):
        learner.fill(generation)
        trainer = threading.Thread(target=train, daemon=True)
        trainer.start()
        trainer.join(0.1)
        actor.receive()
        actor.release()
        trainer.join()
        assert actor.count_wrong(generation) == 0
    assert (len(exported), len(set(exported))) == (2 * handles, handles)


@pytest.mark.parametrize(("bucket", "verdict"), [(4, "met"), (3.9, "missed"), (100, "met")])
def test_weightcast_is_judged_against_the_better_handle_way(module, bucket, verdict):
    ways, report = module("ways"), module("report")
    seconds = dict.fromkeys(ways.WAYS, 1) | {"weightcast": 2}
    seconds |= dict(zip(ways.HANDLE_WAYS, (5, bucket), strict=True))
    samples = {label: [ways.Sample(0, usable)] * 3 for label, usable in seconds.items()}
    row = {"table": "ways", "way": "weightcast", "wrong": 0} | ways.summarize(samples, "weightcast")
    rows = [row | {"model": model} for model in ("policy", "resnet50", "gpt2")]
    text = report.Report([module("steps").Step("ways", "ok", rows=rows)], [], [], False).markdown()
    assert text.count(f"better handle way | {min(5, bucket) / 2:.3f} | {verdict} |") == 3


@pytest.mark.heavy
def test_offline_the_main_job_and_the_rivals_run_in_two_calls(simulate, stub, module, empty_cache):
    """The check tells Hugging Face's client to stay off the network."""
    parts = only("example", "python-benchmark", "ncu", "nsys")
    stub("nsys", TOOLS["nsys"])
    stub("ncu", "kill -KILL $PPID")
    assert simulate(*parts, **empty_cache)[0] == -9
    stub("ncu", TOOLS["ncu"])
    status, text, steps = simulate(*parts, **empty_cache)
    assert status == 0, text
    assert "| From an earlier call | example; Python benchmark |" in text
    assert "; weights: seeded random" in steps["example"][1]
    assert steps["ncu"] == steps["nsys stats"] == ("ok", "")
    for way in module("contenders").HANDLE_WAYS:
        assert re.search(rf"^\| policy \| {way} \| 3 \|.* \| 0 \|$", text, re.M)
