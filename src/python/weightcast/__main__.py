"""`python -m weightcast` runs the `weightcast` command, even where that is not on `PATH`."""

import os
import sys

from ._installed import cmake_prefix_path

if __name__ == "__main__":
    command = os.path.join(cmake_prefix_path, "bin", "weightcast")
    try:
        os.execv(command, ["weightcast", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"weightcast: cannot run {command}: {error.strerror}; install the package again")
