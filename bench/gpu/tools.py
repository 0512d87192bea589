"""Where NVIDIA's tools lie, and what they say on a machine that does not let them work."""

import os
import shutil
from pathlib import Path

# A pattern in a tool's output, and the reason for the skip. A sandbox such as gVisor passes
# ordinary CUDA calls on to the driver, but not those of profilers and debuggers.
REFUSALS = {
    "ERR_NVGPUCTRPERM": "this user may not read the GPU's counters",
    "Failed to initialize the profiler": "the profiler cannot start on this machine",
    "Profiling is not supported on": "the profiler refuses this device",
    "Device not supported": "the sanitizer refuses this device",
    "does not contain CUDA trace data": "nsys may not trace CUDA on this machine",
}


def find_tool(name: str) -> str | None:
    """On PATH, in the toolkit, or in Nsight Compute's folder, which also has a copy of nsys."""
    compiler = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    toolkit = Path(compiler).resolve().parents[1] if compiler else Path("/usr/local/cuda")
    nsights = [Path(ncu).resolve().parent] if (ncu := shutil.which("ncu")) else []
    nsights += sorted(toolkit.glob("nsight-compute*"), reverse=True)
    nsights += sorted(Path("/opt/nvidia/nsight-compute").glob("*"), reverse=True)
    folders = [*os.get_exec_path(), toolkit / "bin"]
    for nsight in nsights:
        folders += [nsight, *nsight.glob("host/target-linux-*")]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))
