"""Builds weightcast for this machine's GPU, tests and times it there, and writes one report.

It needs only the standard library, and no network. docs/reference/gpu-check.md describes the steps.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import platform
import re
import shutil
import signal
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import progress
from report import Report
from steps import Allowance, OutOfTimeError, Runner, Step
from tools import REFUSALS, find_tool

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUDGET_SECONDS = 570
MOST_SHARES = 3  # a step that takes this many times its share has hung
CORES = len(os.sched_getaffinity(0))

LONG_C_TESTS = r"^(soak|stress|histories)\."
TILE_TESTS = [  # the tests of the kernels that pass tiles through shared memory
    "transposed_and_channels_last_tensors_are_copied_both_ways",
    "matrices_are_transposed_and_sliced_for_every_cast_and_size",
]
PROBES = {  # each test of gpu_probe, with its share of the budget
    "exporter_killed": 6,
    "own_handle": 3,
    "after_fork": 4,
    "arena_replaced": 4,
    "arena_taken_over": 5,
    "pinning": 3,
    "slot_released": 7,
    "slot_registered": 6,
    "capture": 3,
    "capture_contrast": 3,
    "vmm_creator_killed": 6,
    "vmm_read_only": 4,
    "vmm_remapped": 5,
}

TORCH_PROBE = """
import torch
has_cuda = torch.cuda.is_available()
print(f"PyTorch {torch.__version__}", "with CUDA" if has_cuda else "without CUDA")
"""


def choose_architectures(capabilities: list[int], known: list[int]) -> str:
    """Machine code for each GPU, or for one that nvcc does not know, the nearest older PTX."""
    chosen = set()
    for capability in capabilities:
        older = [number for number in known if number < capability]
        is_newer = older and capability not in known
        chosen.add(f"{max(older)}-virtual" if is_newer else f"{capability}-real")
    return ";".join(sorted(chosen))


def describe_machine() -> list[tuple[str, str]]:
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [
        ("Date", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())),
        ("CPU", f"{names[0] if names else platform.machine()}, {CORES} cores"),
        ("Load at the start", f"{os.getloadavg()[0]:.1f}"),
        ("System", f"{platform.platform()}, Python {platform.python_version()}"),
    ]


def last_line(step: Step) -> str:
    return step.text.strip().rpartition("\n")[2]


def make_plan(parts: list["Part"], options: argparse.Namespace) -> dict[str, Allowance]:
    """The preparation and the main job may take their whole limits, whatever that leaves."""
    scale = max(1, options.budget / BUDGET_SECONDS)
    preparation = list(PREPARATION)
    if options.simulator:  # its build is finished, and only the main job asks what PyTorch has
        preparation = ["hardware", "PyTorch"] if PARTS["example"] in parts else ["hardware"]
    plan = {name: (PREPARATION[name], PREPARATION[name]) for name in preparation}
    for part in parts:
        for name, share in part.shares.items():
            limit = MOST_SHARES * share
            plan[name] = (limit if name == "example" else share, limit)
    return {name: Allowance(scale * share, scale * limit) for name, (share, limit) in plan.items()}


class Check(Runner):
    def __init__(self, options: argparse.Namespace, logs: Path) -> None:
        self.parts = [part for name, part in PARTS.items() if name in (options.only or PARTS)]
        super().__init__(logs, make_plan(self.parts, options), options.budget)
        self.build, self.output, self.simulated = options.build, options.output, options.simulator
        self.models = ["policy"] if self.simulated else ["policy", "resnet50", "gpt2"]
        self.bench = self.program("bench/gpu/gpu_bench")
        self.machine = describe_machine()
        self.package = "python-sim" if self.simulated else "python"  # for steps that use a GPU
        self.torch_has_cuda = True  # until it says otherwise
        self.gpus: list[list[str]] = []  # which they are, and their driver

    def report(self) -> Report:
        return Report(list(self.steps.values()), self.to_come(), self.machine, self.simulated)

    def changed(self) -> None:
        """Writes both files, so that they tell how far the check came however it ends."""
        progress.save(self.folder, list(self.steps.values()))
        text = self.report().markdown()
        (self.output / "report.md").write_text(text, encoding="utf-8", errors="backslashreplace")
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            archive.add(self.folder, "logs")
        (self.output / "logs.tar.gz").write_bytes(packed.getvalue())

    def run_all(self) -> None:
        if not (self.simulated or self.compile()):
            return
        if self.run("hardware", [self.bench, "hardware"]).is_bad:
            return
        if "PyTorch" in self.plan:
            self.ask_torch()
        if any(step.result == "cut short" for step in self.steps.values()):
            return
        self.go_on()
        for part in self.parts:
            part.run(self)

    def go_on(self) -> None:
        """Moves the logs to the folder that calls under the same conditions share, and adopts what
        an unfinished one left there. Every call prepares anew, and so learns its conditions."""
        conditions = [
            list(self.plan),
            sys.executable,
            os.environ["CUDA_VISIBLE_DEVICES"],
            self.gpus,
        ]
        conditions += [(step.result, step.note, step.rows) for step in self.steps.values()]
        folder = self.build / "progress" / progress.fingerprint(ROOT, conditions)
        if adopted := self.resume(progress.load(folder)):
            self.machine.append(("From an earlier call", "; ".join(adopted)))
        folder.mkdir(parents=True, exist_ok=True)
        for log in self.folder.glob("*.log"):
            shutil.copy(log, folder)
        self.folder = folder

    def program(self, path: str) -> Path:
        return self.build / (f"{path}_sim" if self.simulated else path)

    def few_rounds(self, model: str) -> list[object]:
        """For the tools: the policy, and a larger model if this run has it."""
        return [self.bench, "copy", 1, "policy", *({model} & set(self.models))]

    def compile(self) -> bool:
        """Says whether there is a GPU and a build to go on with."""
        identity, state = "compute_cap,name,uuid,driver_version", "memory.used,utilization.gpu"
        query = f"--query-gpu={identity},{state},compute_mode,persistence_mode"
        gpus = self.run("nvidia-smi", ["nvidia-smi", query, "--format=csv"], quoted=True)
        if gpus.is_bad:
            return False
        self.gpus = [line.split(",")[: len(identity.split(","))] for line in gpus.text.splitlines()]
        nvcc = os.environ.get("CUDACXX") or find_tool("nvcc") or "nvcc"
        known = self.run("nvcc", [nvcc, "--list-gpu-code"])
        if known.is_bad:
            return False
        architectures = choose_architectures(
            [int(a + b) for a, b in re.findall(r"^(\d+)\.(\d),", gpus.text, re.MULTILINE)],
            [int(number) for number in re.findall(r"sm_(\d+)", known.text)],
        )
        settings = {
            "WEIGHTCAST_TESTS": "ON",
            "WEIGHTCAST_CUDA": "ON",
            "CMAKE_CUDA_COMPILER": nvcc,
            "CMAKE_CUDA_ARCHITECTURES": architectures,
            "Python_EXECUTABLE": sys.executable,
        }
        configure = ["cmake", "-S", ROOT, "-B", self.build]
        configure += ["-U_Python_*"]  # what an earlier run found for another interpreter
        configure += [f"-D{name}={value}" for name, value in settings.items()]
        # Unlike -G, the variable lets a folder that is already configured keep its generator.
        generator = {"CMAKE_GENERATOR": "Ninja" if shutil.which("ninja") else "Unix Makefiles"}
        if self.run("configure", configure, environment=generator).is_bad:
            return False
        # Whatever does build is still worth running.
        keep_going = ["-k", 0] if (self.build / "build.ninja").exists() else ["-k"]
        self.run("build", ["cmake", "--build", self.build, "--parallel", CORES, "--", *keep_going])
        return True

    def benchmark(self) -> None:
        command = [self.bench, "copy", 1 if self.simulated else 101, *self.models]
        self.run("benchmark", command, quoted=True)  # its text says what it left out, and why

    def fold(self) -> None:
        program = self.program("bench/gpu/gpu_fold")
        if program.exists():
            self.run("fold", [program, 0.05 if self.simulated else 100], quoted=True)
        else:
            self.add("fold", "skipped", "gpu_fold was not built: it needs cuBLAS")

    def probe(self, name: str) -> None:
        self.run(f"probe {name}", [self.program("bench/gpu/gpu_probe"), name])

    def probes(self) -> None:
        for name in PROBES:
            self.probe(name)

    def latency(self) -> None:
        self.probe("latency")

    def run_ctest(self, name: str, selection: list[str], environment: dict[str, str]) -> None:
        """ctest's own timeout comes first, so that it can say which test was slow."""
        command = ["ctest", "--test-dir", self.build, "-L", "sim" if self.simulated else "gpu"]
        command += ["--parallel", CORES, "--timeout", int(0.9 * self.plan[name].limit)]
        command += ["--output-on-failure", "--no-tests=error", *selection]
        self.run(name, command, environment=environment, quoted=True)

    def c_tests(self) -> None:
        self.run_ctest("C tests", ["-E", LONG_C_TESTS], {})

    def soak(self) -> None:
        """Few kills, since each is followed by a new process and so a new context."""
        self.run_ctest("soak", ["-R", LONG_C_TESTS], {"SOAK_KILLS": "12", "FUZZ_RUNS": "20"})

    def doctor(self) -> None:
        """To the doctor a broken relay is a warning, since actors have slower routes."""
        command = self.build / ("tests/cli/weightcast_cli_sim" if self.simulated else "weightcast")
        step = self.run("doctor", [command, "doctor"], quoted=True)
        if broken := re.search(r"^warning +relay +(.*)", step.text, re.MULTILINE):
            step.result, step.note = "failed", f"its relay failed: {broken[1]}"
        elif step.result == "ok" and re.search(r"^absent +NCCL", step.text, re.MULTILINE):
            step.note = "no relay was tried: NCCL cannot be loaded"

    def run_python(
        self,
        name: str,
        arguments: Sequence[object],
        needs: Sequence[str],
        package: str = "python",
        **options: Any,
    ) -> Step:
        """Runs a step in this interpreter, or skips it for the first thing that is missing."""
        for module in needs:
            if not importlib.util.find_spec(module):
                return self.add(name, "skipped", f"{sys.executable} has no {module}")
        if not (self.build / package / "weightcast/_native.abi3.so").exists():
            return self.add(name, "skipped", "the Python package was not built: it needs Python.h")
        if "torch" in needs and not (self.torch_has_cuda or self.simulated):
            return self.add(name, "skipped", "PyTorch cannot use the GPU")
        path = filter(None, [str(self.build / package), os.environ.get("PYTHONPATH")])
        environment = {"PYTHONPATH": os.pathsep.join(path)}
        return self.run(name, [sys.executable, *arguments], environment=environment, **options)

    def ask_torch(self) -> None:
        """This also takes the time of its first import, which may have to read from the disk."""
        step = self.run_python("PyTorch", ["-c", TORCH_PROBE], ["torch"], self.package)
        step.note = step.note or last_line(step)
        self.torch_has_cuda = "without CUDA" not in step.text

    def device(self) -> list[str]:
        """The frameworks' CPU tensors try a script's logic when there is only the simulator."""
        return ["--device", "cpu"] if self.simulated else []

    def example(self) -> None:
        """The main job, without which the check has failed. It needs none of PyTorch's kernels,
        so PyTorch's CUDA build runs it on the simulated GPU too."""
        on_gpu = self.torch_has_cuda or not self.simulated
        device, route = ("cuda", "cuda") if on_gpu else ("cpu", "host")
        arguments = [ROOT / "docs/examples/resnet.py", "--device", device]
        step = self.run_python("example", arguments, ["torch", "numpy"], self.package, quoted=True)
        step.require("weights: ", "every byte arrived")
        routes = set(re.findall(r"by route (\S+)", step.text))
        if step.result == "skipped":
            step.result, step.note = "failed", f"the main job did not run: {step.note}"
        elif step.result == "ok" and routes != {route}:
            step.result, step.note = "failed", f"route {', '.join(sorted(routes))}, not {route}"
        elif step.result == "ok":
            weights = step.text.partition("weights: ")[2].partition("\n")[0]
            step.note = f"route {route}; weights: {weights}"

    def python_benchmark(self) -> None:
        arguments = [HERE / "ways.py", self.bench, *self.models, *self.device()]
        arguments += ["--rounds", 3] if self.simulated else []
        self.run_python("Python benchmark", arguments, ["torch", "numpy"])

    def python_tests(self) -> None:
        # Only the files that have such tests, so that what the others import is not needed.
        files = sorted((ROOT / "tests/python").glob("test_*.py"))
        uses_gpu = re.compile(r"def test_\w+\([^)]*\b(gpu\w*|place|simulated)\b|mark\.gpu\b").search
        arguments = ["-m", "pytest", "-v", "-rfEs", "-p", "no:cacheprovider"]
        arguments += ["--continue-on-collection-errors", "-m", "gpu and not heavy"]
        arguments += [file for file in files if uses_gpu(file.read_text(encoding="utf-8"))]
        needs = ["torch", "numpy", "pytest"]
        step = self.run_python("Python tests", arguments, needs, self.package)
        step.note = step.note or last_line(step).lstrip("= ").rpartition(" in ")[0]

    def frameworks(self) -> None:
        for name, module in (("JAX", "jax"), ("CuPy", "cupy")):
            self.run_python(name, [HERE / "frameworks.py", module, *self.device()], [module])

    def relays(self) -> None:
        for name, ranks in (("relay, one rank", 1), ("relay, two ranks", 2)):
            self.run_python(name, [HERE / "relays.py", ranks, *self.device()], ["torch"])

    def run_tool(
        self, name: str, command: Sequence[object], *, shows: Sequence[str] = (), **options: Any
    ) -> Step:
        """Runs a tool if it is there. One that saw none of our work has checked nothing."""
        tool = find_tool(str(command[0]))
        if not tool:
            return self.add(name, "skipped", f"{command[0]} is not installed")
        step = self.run(name, [tool, *command[1:]], **options)
        step.require(*shows)
        if step.is_bad:
            step.excuse(REFUSALS)
        step.rows = []  # a program's times mean nothing under a tool
        return step

    def sanitize(self, tool: str, what: str, program: Sequence[object], *shows: str) -> None:
        # The library tries calls that may fail, and copes; those are not errors.
        command = ["compute-sanitizer", "--tool", tool, "--target-processes", "all"]
        command += ["--report-api-errors", "no", "--error-exitcode", 1, *program]
        self.run_tool(f"{tool} {what}", command, shows=shows, environment={"TEST_ON_GPU": "1"})

    def sanitizer(self) -> None:
        """A race between the lanes of one warp is only a warning to racecheck, and no error."""
        kernels = self.program("tests/kernels/test_kernels")
        self.sanitize("memcheck", "channel", self.few_rounds("resnet50"), "ERROR SUMMARY: 0 errors")
        self.sanitize("memcheck", "kernels", [kernels], "ERROR SUMMARY: 0 errors")
        shows = "RACECHECK SUMMARY: 0 hazards", f"{len(TILE_TESTS)} passed"
        self.sanitize("racecheck", "tiles", [kernels, *TILE_TESTS], *shows)

    def nsys(self) -> None:
        profile = self.folder / "timeline.nsys-rep"
        command = ["nsys", "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"]
        command += ["--force-overwrite=true", f"--output={profile}", *self.few_rounds("gpt2")]
        step = self.run_tool("nsys", command)
        raw = profile.with_suffix(".qdstrm")
        if step.result != "ok":
            self.add("nsys stats", "skipped", "there is no timeline")
        elif raw.exists() and not profile.exists():
            reason = f"this nsys lacks its importer: open {raw.name} in a whole Nsight Systems"
            self.add("nsys stats", "skipped", reason)
        else:
            command = ["nsys", "stats", "--force-export=true"]
            command += ["--report=nvtx_sum,cuda_gpu_kern_sum,cuda_api_sum", profile]
            shows = ["publish", "pull", "wc_copy_kernel"]
            self.run_tool("nsys stats", command, shows=shows, quoted=True)
            profile.with_suffix(".sqlite").unlink(missing_ok=True)  # large, and made at will

    def ncu(self) -> None:
        """The third and fourth launches are the first publish and pull with tables in place.
        Clocks are left alone: a killed ncu would leave them locked."""
        command = ["ncu", "--kernel-name", "wc_copy_kernel", "--launch-skip", 2]
        command += ["--launch-count", 2, "--clock-control", "none"]
        for section in ("SpeedOfLight", "MemoryWorkloadAnalysis", "LaunchStats", "Occupancy"):
            command += ["--section", section]
        command += ["--export", self.folder / "kernel", "--force-overwrite", "--page", "details"]
        command += [self.bench, "copy", 1, self.models[-1]]
        self.run_tool("ncu", command, shows=["wc_copy_kernel"], quoted=True)


class Part(NamedTuple):
    run: Callable[[Check], None]
    shares: dict[str, int]  # its steps, and each one's share of the budget, in seconds


# Their limits, in seconds. A machine that has just started loads its driver, and reads every
# program from a slow disk.
PREPARATION = {
    "nvidia-smi": 120,
    "nvcc": 120,
    "configure": 300,
    "build": 1200,
    "hardware": 120,
    "PyTorch": 240,
}

# The most valuable first: the main job, the targets, whether the rest is right, open questions,
# and last what explains a figure.
PARTS = {
    "example": Part(Check.example, {"example": 40}),
    "benchmark": Part(Check.benchmark, {"benchmark": 30}),
    "python-benchmark": Part(Check.python_benchmark, {"Python benchmark": 45}),
    "doctor": Part(Check.doctor, {"doctor": 15}),
    "python-tests": Part(Check.python_tests, {"Python tests": 50}),
    "c-tests": Part(Check.c_tests, {"C tests": 65}),
    "frameworks": Part(Check.frameworks, {"JAX": 20, "CuPy": 15}),
    "probes": Part(Check.probes, {f"probe {name}": share for name, share in PROBES.items()}),
    "relays": Part(Check.relays, {"relay, one rank": 12, "relay, two ranks": 30}),
    "latency": Part(Check.latency, {"probe latency": 25}),
    "fold": Part(Check.fold, {"fold": 10}),
    "ncu": Part(Check.ncu, {"ncu": 15}),
    "sanitizer": Part(
        Check.sanitizer, {"memcheck channel": 15, "memcheck kernels": 25, "racecheck tiles": 25}
    ),
    "nsys": Part(Check.nsys, {"nsys": 12, "nsys stats": 5}),
    "soak": Part(Check.soak, {"soak": 25}),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="by default all parts")
    parser.add_argument("--build", type=Path, help="by default build/gpu-check")
    parser.add_argument(
        "--output",
        type=Path,
        help="the folder for report.md and logs.tar.gz; by default the build folder's report/",
    )
    parser.add_argument(
        "--budget",
        type=float,
        default=BUDGET_SECONDS,
        help="seconds for this call (%(default)s); the next call goes on where it ended",
    )
    parser.add_argument(
        "--simulator",
        action="store_true",
        help="try the steps on the simulator of a finished build, by default build/default",
    )
    options = parser.parse_args()
    if not 0 < options.budget < float("inf"):
        parser.error("--budget must be a positive number of seconds")
    default = ROOT / "build" / ("default" if options.simulator else "gpu-check")
    options.build = (options.build or default).resolve()
    options.output = (options.output or options.build / "report").resolve()
    return options


def set_environment(shared_folder: str) -> None:
    # Two GPUs show all that more would, and CUDA starts sooner.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:2])
    os.environ["WEIGHTCAST_DIR"] = shared_folder
    # Nothing uses the network.
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    # What pip put beside this interpreter may be all there is: cmake, ninja, NCCL.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    os.environ["VIRTUAL_ENV"] = sys.prefix
    os.environ["PYTHONUNBUFFERED"] = "1"  # or a killed step's output would be lost
    # A calling make's jobs, a trace and blocking launches would each spoil a step.
    for name in ("MAKEFLAGS", "MAKELEVEL", "WEIGHTCAST_TRACE", "CUDA_LAUNCH_BLOCKING"):
        os.environ.pop(name, None)


def main() -> int:
    options = parse_options()
    shared = os.environ.get("WEIGHTCAST_DIR") or "/dev/shm"
    options.output.mkdir(parents=True, exist_ok=True)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="wcast-check-", dir=shared) as shared_folder,
        tempfile.TemporaryDirectory(prefix="wcast-logs-") as logs,
    ):
        set_environment(shared_folder)
        check = Check(options, Path(logs))
        with contextlib.suppress(KeyboardInterrupt, OutOfTimeError):
            check.run_all()
        check.changed()  # the report lists what was not reached
        if check.is_complete():
            shutil.rmtree(check.folder)  # so that the next call is a new check
    report = check.report()
    print(f"\n{report.summary()}\n\nThe report is {options.output / 'report.md'}")
    if not check.is_complete():
        print("The check is unfinished: call it again to go on.")
    return 1 if report.problems() else 0


if __name__ == "__main__":
    sys.exit(main())
