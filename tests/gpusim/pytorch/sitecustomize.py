"""Loads the shim as Python starts, so that PyTorch finds it before any real runtime or driver."""

import ctypes

ctypes.CDLL("$<TARGET_FILE:gpusim_pytorch>", ctypes.RTLD_GLOBAL)  # CMake fills in the path
