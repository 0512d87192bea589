#!/bin/sh
# Makes FOLDER a Python environment for the tests, and adds to one that exists only what it lacks.
# PyTorch is the one that $PYTHON can import, or else a CPU build from conda-forge or PyPI.
#
# Usage: environment.sh FOLDER [heavy]
set -eu

here=$(dirname "$0")
folder=$1
base=${PYTHON:-python3}
python=$folder/bin/python

has() {
    "$1" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$2'))" 2>/dev/null
}

# The constraint keeps a peer from replacing PyTorch with a build of its own choice.
install() {
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile \
        --constraint "$folder/constraints.txt" "$@"
}

site_packages() {
    "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

# torchvision, which timm needs, is compiled against one build of PyTorch: the two come together.
create_with_micromamba() {
    command -v micromamba >/dev/null &&
        micromamba create --yes --quiet --prefix "$(realpath -m "$folder")" --channel conda-forge \
            python=3.12 pip 'pytorch-cpu>=2.13' 'torchvision=*=cpu*'
}

create() {
    rm -rf "$folder"
    if has "$base" torch; then
        "$base" -m venv "$folder"
        "$base" -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
            >"$(site_packages "$python")/base.pth"
    elif ! create_with_micromamba; then
        "$base" -m venv --clear "$folder"
        # PyPI's own build brings several gigabytes of CUDA libraries.
        "$python" -m pip install --quiet --retries 0 torch torchvision \
            --index-url https://download.pytorch.org/whl/cpu 2>/dev/null ||
            "$python" -m pip install --quiet torch
    fi
    "$python" -c 'from importlib.metadata import version; print("torch==" + version("torch"))' \
        >"$folder/constraints.txt"
}

if [ ! -s "$folder/constraints.txt" ]; then
    if [ -e "$folder" ] && [ ! -e "$folder/pyvenv.cfg" ] && [ ! -e "$folder/conda-meta" ]; then
        echo "$folder exists and is not a Python environment; name another folder" >&2
        exit 1
    fi
    create
fi
install --requirement "$here/requirements.txt"

if [ "${2:-}" = heavy ]; then
    install --requirement "$here/requirements-heavy.txt"
    install --no-deps crumpets unilab-rl
fi
