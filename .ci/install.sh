# shellcheck shell=sh
# Installs the tools that the machine lacks, or fails. .ci/run sources it, since it extends PATH.

fail() {
    echo "CI failed: $*" >&2
    exit 1
}

has() {
    command -v "$1" > /dev/null
}

is_installed() {
    dpkg-query --show --showformat='${db:Status-Status}' "$1" 2> /dev/null | grep -qx installed
}

install_packages() {
    [ "$(id -u)" = 0 ] && as_root= || as_root=sudo
    $as_root apt-get update -qq &&
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

# install_wheels NAME: unpacks .ci/requirements-NAME.txt in build/tools/NAME, and adds its programs
# to PATH. Sets `toolkit` to the folder that has their bin, include and lib.
install_wheels() {
    echo "Installing $1 from NVIDIA's wheels."
    folder=$PWD/build/tools/$1
    toolkit=$folder/nvidia/cu13
    PATH=$PATH:$toolkit/bin
    rm -rf "$folder" && python3 -m venv build/tools/pip &&
        PIP_ROOT_USER_ACTION=ignore build/tools/pip/bin/pip install --quiet --no-deps \
            --disable-pip-version-check --target "$folder" --requirement ".ci/requirements-$1.txt"
}

# The wheels lack the names that nvcc and CMake look for, and keep NCCL in a folder of its own.
install_nvcc() {
    install_wheels nvcc &&
        ln -s lib "$toolkit/lib64" &&
        ln -s libcudart.so.13 "$toolkit/lib/libcudart.so" &&
        ln -s libcublas.so.13 "$toolkit/lib/libcublas.so" &&
        ln -s libcublasLt.so.13 "$toolkit/lib/libcublasLt.so" &&
        ln -s ../../nccl/include/nccl.h "$toolkit/include" &&
        ln -s ../../nccl/lib/libnccl.so.2 "$toolkit/lib" &&
        export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$toolkit/lib"
}

# install_conda NAME PACKAGE: installs it from conda-forge in build/tools/NAME, where the tests look.
install_conda() {
    [ -d "build/tools/$1/conda-meta" ] ||
        micromamba create --quiet --yes --prefix "$PWD/build/tools/$1" --override-channels \
            --channel conda-forge "$2" ||
        fail "the tests of remotes need $2, and micromamba could not install it"
}

missing=
for package in gcc g++ make cmake pkg-config clang clang-format clang-tidy libclang-rt-14-dev \
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user spin iproute2 python3-dev python3-venv \
    libzstd-dev libcurl4-openssl-dev openssl; do
    is_installed "$package" || missing="$missing $package"
done
# shellcheck disable=SC2086 # several words
[ -z "$missing" ] || install_packages $missing || fail "apt could not install$missing"

has micromamba || install_packages micromamba ||
    fail "the tests with vLLM need micromamba, and apt could not install it: put it on PATH"
has nginx || install_conda nginx nginx # Debian's package would start a service
has weed || install_conda seaweedfs seaweedfs=4.18
install_conda old-libcurl libcurl=7.81.0 # the release that Ubuntu 22.04 has
has nvcc || install_nvcc ||
    fail "the tests of CUDA need nvcc, and pip could not install it: put CUDA 13 on PATH"
{ has cuobjdump && has nvdisasm; } || install_wheels cuobjdump ||
    fail "the tests of CUDA need cuobjdump and nvdisasm, and pip could not install them"
