#!/bin/sh
# check.sh CC MODEL.pml FAULT...: the model must hold in full, and fail with each fault defined.
set -eu
cc=$1 model=$2
shift 2
command -v spin > /dev/null || { echo "skipped: spin is not installed"; exit 77; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# search DEFINE OPTIMISATION
search() {
    spin "-D$1" -a "$model" > /dev/null
    "$cc" "$2" -w -DSAFETY -DNOREDUCE -o pan pan.c
    ./pan -m100000 -w22 > report || true
    echo "$1: $(grep -E 'pan:1|states, stored' report | tr -s ' \n' ' ')"
}

search CORRECT -O1
if ! grep -q 'errors: 0' report || grep -qE 'not completed|too small' report; then
    cat report
    exit 1
fi
for fault; do
    search "$fault" -O0
    grep -qE 'pan:1: (assertion violated|invalid end state)' report || { echo "not found"; exit 1; }
done
