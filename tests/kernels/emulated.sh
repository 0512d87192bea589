#!/bin/sh
# Builds the kernel tests for aarch64 and runs them under qemu-user, so that x86-64 machines check
# the NEON kernels too. Usage: emulated.sh PROGRAM COMPILER_ARGUMENT...
set -eu
for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    if ! command -v $tool > /dev/null; then
        echo "skipped: no $tool (Debian has it in gcc-aarch64-linux-gnu or qemu-user)"
        exit 77
    fi
done
program=$1
shift
aarch64-linux-gnu-gcc -std=c11 -O2 -static -pthread -D_GNU_SOURCE "$@" -lm -o "$program"
exec qemu-aarch64 -cpu cortex-a72 "$program"
