"""Where pip put the C library and its headers."""

import os

from . import _native

# Beside the extension module, since an editable install leaves this file in the checkout.
cmake_prefix_path: str = os.path.dirname(os.path.abspath(_native.__file__))
"""The prefix under which CMake's `find_package(weightcast)` finds the package's own library."""


def get_include() -> str:
    """The folder to put on a compiler's include path, for `<weightcast/weightcast.h>`."""
    return os.path.join(cmake_prefix_path, "include")
