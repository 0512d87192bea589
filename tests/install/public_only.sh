#!/bin/sh
# public_only.sh OBJECT...: the objects use nothing of the library that the shared one hides.
set -eu
needed=$(nm --undefined-only "$@")
echo "$needed" | grep -q ' wcast_'
if echo "$needed" | grep ' wc_'; then
    echo "a wheel's extension module cannot reach the above"
    exit 1
fi
