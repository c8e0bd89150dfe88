#!/usr/bin/env bash
# Copies programs into a folder of an image's layer, with the libraries that they need. Usage: layer.sh LAYER FOLDER PROGRAM...
set -euo pipefail
layer=$1 folder=$2
shift 2
install -D -t "$layer/$folder" "$@"
# Go's position-independent programs need the loader, though ldd does not say so. The shell brings it along.
for library in $(ldd "$@" /bin/sh 2>/dev/null | grep -o '/[^ :]*lib[^ :]* (' | tr -d ' (' | sort -u); do
    install -D "$library" "$layer$library"
done
