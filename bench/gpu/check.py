"""Builds weightcast for this machine's GPU, tests and times it there, and writes one report.

It needs only the standard library, and no network. docs/gpu-check.md describes the steps.
"""

import argparse
import importlib.util
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from report import Report
from steps import Runner

ROOT = Path(__file__).resolve().parents[2]
BUDGET_SECONDS = 470
CORES = len(os.sched_getaffinity(0))

PROBES = {  # each test of gpu_probe, with its time limit
    "exporter_killed": 20,
    "own_handle": 15,
    "after_fork": 15,
    "arena_replaced": 15,
    "arena_taken_over": 15,
    "pinning": 15,
    "capture": 15,
    "capture_contrast": 15,
    "latency": 60,
}

TORCH_PROBE = """
import torch
has_cuda = torch.cuda.is_available()
print(f"PyTorch {torch.__version__}", "with CUDA" if has_cuda else "without CUDA")
"""


def find_tool(name):
    """On PATH, or in the toolkit, whose folder often is not."""
    compiler = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    toolkit = Path(compiler).resolve().parent if compiler else "/usr/local/cuda/bin"
    return shutil.which(name) or shutil.which(name, path=toolkit)


def choose_architectures(capabilities, known):
    """Machine code for each GPU, or for one that nvcc does not know, the nearest older PTX."""
    chosen = set()
    for capability in capabilities:
        older = [number for number in known if number < capability]
        is_newer = older and capability not in known
        chosen.add(f"{max(older)}-virtual" if is_newer else f"{capability}-real")
    return ";".join(sorted(chosen))


def describe_machine():
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [
        ("Date", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())),
        ("CPU", f"{names[0] if names else platform.machine()}, {CORES} cores"),
        ("Load at the start", f"{os.getloadavg()[0]:.1f}"),
        ("System", f"{platform.platform()}, Python {platform.python_version()}"),
    ]


def last_line(step):
    return step.text.strip().rpartition("\n")[2]


class Check(Runner):
    def __init__(self, options):
        super().__init__(options.output, BUDGET_SECONDS)
        self.build, self.simulated = options.build, options.simulator
        self.models = ["policy"] if self.simulated else ["policy", "resnet50", "gpt2"]
        self.bench = self.program("bench/gpu/gpu_bench")
        self.machine = describe_machine()
        self.torch = None

    def program(self, path):
        return self.build / (f"{path}_sim" if self.simulated else path)

    def few_rounds(self):
        """For the tools: the smallest model and the largest."""
        return [self.bench, "copy", 2, *dict.fromkeys([self.models[0], self.models[-1]])]

    def prepare(self):
        """Builds if need be, and says whether there is a GPU to go on with."""
        if not self.simulated and not self.compile():
            return False
        return not self.run("hardware", 20, [self.bench, "hardware"]).is_bad

    def compile(self):
        fields = "compute_cap,name,driver_version,memory.used,utilization.gpu,compute_mode"
        gpus = self.run(
            "nvidia-smi", 20, ["nvidia-smi", f"--query-gpu={fields}", "--format=csv"], quoted=True
        )
        if gpus.is_bad:
            return False
        nvcc = os.environ.get("CUDACXX") or find_tool("nvcc") or "nvcc"
        known = self.run("nvcc", 10, [nvcc, "--list-gpu-code"])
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
        configure = ["cmake", "-S", ROOT, "-B", self.build, "-G", "Unix Makefiles"]
        configure += ["-U_Python_*"]  # what an earlier run found for another interpreter
        configure += [f"-D{name}={value}" for name, value in settings.items()]
        if self.run("configure", 45, configure).is_bad:
            return False
        # Whatever does build is still worth running.
        build = ["cmake", "--build", self.build, "--parallel", CORES, "--", "--keep-going"]
        self.run("build", 180, build)
        return True

    def benchmark(self):
        self.run("benchmark", 45, [self.bench, "copy", 2 if self.simulated else 101, *self.models])

    def fold(self):
        program = self.program("bench/gpu/gpu_fold")
        if program.exists():
            self.run("fold", 45, [program, 0.05 if self.simulated else 100], quoted=True)
        else:
            self.add("fold", "skipped", "gpu_fold was not built: it needs cuBLAS")

    def probes(self):
        for name, limit in PROBES.items():
            self.run(f"probe {name}", limit, [self.program("bench/gpu/gpu_probe"), name])

    def c_tests(self):
        command = ["ctest", "--test-dir", self.build, "-L", "sim" if self.simulated else "gpu"]
        command += ["--parallel", 8, "--timeout", 110, "--output-on-failure", "--no-tests=error"]
        self.run("C tests", 120, command, quoted=True)

    def doctor(self):
        command = self.build / ("tests/cli/weightcast_cli_sim" if self.simulated else "weightcast")
        self.run("doctor", 40, [command, "doctor"], quoted=True)

    def run_python(self, name, limit, arguments, needs, package):
        """Runs a step in this interpreter, or skips it for the first thing that is missing."""
        for module in ["torch", *needs]:
            if not importlib.util.find_spec(module):
                return self.add(name, "skipped", f"{sys.executable} has no {module}")
        if not (self.build / package / "weightcast/_native.abi3.so").exists():
            return self.add(name, "skipped", "the Python package was not built: it needs Python.h")
        if not self.simulated:
            self.torch = self.torch or self.run("PyTorch", 45, [sys.executable, "-c", TORCH_PROBE])
            self.torch.note = self.torch.note or last_line(self.torch)
            if "with CUDA" not in self.torch.text:
                return self.add(name, "skipped", "PyTorch cannot use the GPU")
        path = filter(None, [str(self.build / package), os.environ.get("PYTHONPATH")])
        environment = {"PYTHONPATH": os.pathsep.join(path)}
        return self.run(name, limit, [sys.executable, *arguments], environment=environment)

    def python_benchmark(self):
        arguments = [Path(__file__).with_name("ways.py"), self.bench, *self.models]
        if self.simulated:  # which PyTorch cannot use
            arguments += ["--device", "cpu", "--rounds", 3]
        self.run_python("Python benchmark", 75, arguments, ["numpy"], "python")

    def python_tests(self):
        # Only the files that have such tests, so that what the others import is not needed.
        files = sorted((ROOT / "tests/python").glob("test_*.py"))
        uses_gpu = re.compile(r"def test_\w+\([^)]*\b(gpu|place)\b|mark\.gpu\b").search
        arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu and not heavy"]
        arguments += [file for file in files if uses_gpu(file.read_text(encoding="utf-8"))]
        package = "python-sim" if self.simulated else "python"
        step = self.run_python("Python tests", 100, arguments, ["numpy", "pytest"], package)
        step.note = step.note or last_line(step).rpartition(" in ")[0]

    def run_tool(self, name, limit, command, *, shows=(), **options):
        """Runs a tool if it is there. One that saw none of our work has checked nothing."""
        tool = find_tool(command[0])
        if not tool:
            return self.add(name, "skipped", f"{command[0]} is not installed")
        step = self.run(name, limit, [tool, *command[1:]], **options)
        unseen = [word for word in shows if word not in step.text]
        if step.result == "ok" and unseen:
            step.result, step.note = "failed", f"its output lacks {', '.join(unseen)}"
        step.rows = []  # a program's times mean nothing under a tool
        return step

    def sanitizer(self):
        # The library tries calls that may fail, and copes; those are not errors.
        memcheck = ["compute-sanitizer", "--tool", "memcheck", "--target-processes", "all"]
        memcheck += ["--report-api-errors", "no", "--error-exitcode", 1]
        programs = {
            "channel": self.few_rounds(),
            "kernels": [self.program("tests/kernels/test_kernels")],
        }
        for name, program in programs.items():
            self.run_tool(
                f"memcheck {name}",
                45,
                memcheck + program,
                shows=["ERROR SUMMARY: 0 errors"],
                environment={"TEST_ON_GPU": "1"},
            )

    def nsys(self):
        profile = self.folder / "timeline.nsys-rep"
        command = ["nsys", "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"]
        command += ["--force-overwrite=true", f"--output={profile}", *self.few_rounds()]
        if self.run_tool("nsys", 40, command).result == "ok":
            command = ["nsys", "stats", "--force-export=true"]
            command += ["--report=nvtx_sum,cuda_gpu_kern_sum,cuda_api_sum", profile]
            shows = ["publish", "pull", "wc_copy_kernel"]
            self.run_tool("nsys stats", 20, command, shows=shows, quoted=True)

    def ncu(self):
        """The third and fourth launches are the first publish and pull with tables in place.
        Clocks are left alone: a killed ncu would leave them locked."""
        command = ["ncu", "--kernel-name", "wc_copy_kernel", "--launch-skip", 2]
        command += ["--launch-count", 2, "--clock-control", "none"]
        for section in ("SpeedOfLight", "MemoryWorkloadAnalysis", "LaunchStats", "Occupancy"):
            command += ["--section", section]
        command += ["--export", self.folder / "kernel", "--force-overwrite", "--page", "details"]
        command += [self.bench, "copy", 1, self.models[-1]]
        step = self.run_tool("ncu", 45, command, shows=["wc_copy_kernel"], quoted=True)
        if "ERR_NVGPUCTRPERM" in step.text:
            step.result, step.note = "skipped", "this user may not read the GPU's counters"


# Measurements come first, while the GPU is sure to be idle; the tools are the easiest to spare.
PARTS = {
    "benchmark": Check.benchmark,
    "python-benchmark": Check.python_benchmark,
    "fold": Check.fold,
    "probes": Check.probes,
    "c-tests": Check.c_tests,
    "python-tests": Check.python_tests,
    "doctor": Check.doctor,
    "sanitizer": Check.sanitizer,
    "nsys": Check.nsys,
    "ncu": Check.ncu,
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="by default all parts")
    parser.add_argument("--build", type=Path, help="by default build/gpu-check")
    parser.add_argument("--output", type=Path, help="by default the build folder's report/")
    parser.add_argument(
        "--simulator",
        action="store_true",
        help="try the steps on the simulator of a finished build, by default build/default",
    )
    options = parser.parse_args()
    default = ROOT / "build" / ("default" if options.simulator else "gpu-check")
    options.build = (options.build or default).resolve()
    options.output = (options.output or options.build / "report").resolve()
    return options


def set_environment(shared_folder):
    """Two GPUs show all that more would, and CUDA starts sooner. A calling make's jobs, a trace
    and blocking launches would each spoil a step."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:2])
    os.environ["WEIGHTCAST_DIR"] = shared_folder
    for name in ("MAKEFLAGS", "MAKELEVEL", "WEIGHTCAST_TRACE", "CUDA_LAUNCH_BLOCKING"):
        os.environ.pop(name, None)


def main():
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    check = Check(options)
    with tempfile.TemporaryDirectory(prefix="wcast-check-", dir="/dev/shm") as shared_folder:
        set_environment(shared_folder)
        try:
            if check.prepare():
                for part in dict.fromkeys(options.only or PARTS):
                    PARTS[part](check)
        except KeyboardInterrupt:
            check.add("the remaining steps", "failed", "interrupted")
    report = Report(check.steps, check.machine, options.simulator)
    path = options.output / "report.md"
    path.write_text(report.markdown(), encoding="utf-8", errors="backslashreplace")
    print(f"\n{report.summary()}\n\nThe report is {path}")
    return 1 if report.problems() else 0


if __name__ == "__main__":
    sys.exit(main())
