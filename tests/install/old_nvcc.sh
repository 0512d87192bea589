#!/bin/sh
# old_nvcc.sh CMAKE SOURCE: with an nvcc older than 12, AUTO builds for the host and ON is an error.
set -eux
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cat > "$work/nvcc" <<'END'
#!/bin/sh
echo "Cuda compilation tools, release 11.8, V11.8.89"
END
chmod +x "$work/nvcc"

"$1" -S "$2" -B "$work/build" -D CMAKE_CUDA_COMPILER="$work/nvcc" > "$work/log"
grep 'nvcc 11.8 is older than 12: building the host back end alone' "$work/log"
if grep '\.cu"' "$work/build/compile_commands.json"; then exit 1; fi

if "$1" "$work/build" -D CMAKE_CUDA_COMPILER="$work/nvcc" -D WEIGHTCAST_CUDA=ON 2> "$work/log"; then exit 1; fi
grep 'nvcc 11.8 is older than 12' "$work/log"
