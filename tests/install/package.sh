#!/bin/sh
# package.sh CMAKE BUILD: installs, moves the installed tree, and then builds and runs a C and a C++
# program against it, shared and static, through find_package and through pkg-config.
set -eux
cmake=$1
for tool in pkg-config "${CXX:-c++}"; do
    command -v "$tool" || { echo "skipped: there is no $tool"; exit 77; }
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -R "$(dirname "$0")/consumer" "$work"
cd "$work"
export WEIGHTCAST_DIR="$work"

env -u DESTDIR "$cmake" --install "$2" --prefix "$work/first"
mv first moved
moved/bin/weightcast --version

# run PROGRAM KIND: it works, and needs the shared library only if KIND is shared.
run() {
    "$1"
    if readelf -d "$1" | grep -q 'NEEDED.*libweightcast'; then linked=shared; else linked=static; fi
    test "$linked" = "$2"
}

"$cmake" -S consumer -B build -D CMAKE_PREFIX_PATH="$work/moved"
"$cmake" --build build
for kind in shared static; do
    run "build/c_$kind" "$kind"
    run "build/cpp_$kind" "$kind"
done

PKG_CONFIG_PATH=$(dirname "$(find "$work/moved" -name weightcast.pc)")
export PKG_CONFIG_PATH
test "weightcast $(pkg-config --modversion weightcast)" = "$(moved/bin/weightcast --version)"
shared="$(pkg-config --cflags --libs weightcast) -Wl,-rpath,$(pkg-config --variable=libdir weightcast)"
static=$(pkg-config --static --cflags --libs weightcast | sed 's/-lweightcast/-l:libweightcast.a/')
# shellcheck disable=SC2086 # the flags are several words
{
    "${CC:-cc}" consumer/main.c $shared -o c
    run ./c shared
    "${CC:-cc}" consumer/main.c $static -o c
    run ./c static
    "${CXX:-c++}" consumer/main.cpp $shared -o cpp
    run ./cpp shared
    "${CXX:-c++}" consumer/main.cpp $static -o cpp
    run ./cpp static
}
