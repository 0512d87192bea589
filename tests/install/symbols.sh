#!/bin/sh
# symbols.sh LIBRARY HEADERS: the shared library exports exactly what the public headers declare,
# and needs no library but the C runtime's.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A declaration may break its line anywhere, so each is put on one.
cat "$2"/*.h | grep -v '^#' | tr '\n;' ' \n' |
    sed -n 's/.*WCAST_API [^(]*\<\(wcast_[a-z0-9_]*\)(.*/\1/p' | sort > "$work/declared"
nm --dynamic --defined-only "$1" | cut -d ' ' -f 3 | sort > "$work/exported"
test -s "$work/declared"
diff -u "$work/declared" "$work/exported"

readelf -d "$1" | grep NEEDED > "$work/needed"
if grep -Ev '\[(lib(c|m|dl|rt|pthread)\.so|ld-linux)' "$work/needed"; then
    echo "the library must not need the above"
    exit 1
fi
