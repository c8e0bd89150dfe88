#!/usr/bin/env bash
# Checks that every place names the version of Cargo.toml. Usage: version.sh [TAG], where TAG must name it too.
# Nodes keep an image that they have, so a manifest with an earlier version would give new flags to an old program.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
status=0

# Reads the versions that a place names, of which there must be at least one. Usage: expect PLACE
expect() {
    local found
    found=$(tr -d '"' | sort -u | paste -sd ' ')
    [ "$found" != "$version" ] || return 0
    echo "$1 has ${found:-no version}, but Cargo.toml has $version" >&2
    status=1
}

for lock in Cargo.lock agent/fuzz/Cargo.lock; do
    expect $lock < <(sed -nE '/^name = "(holdfast-(agent|cluster|crds|operator)|kubectl-holdfast)"/{n;s/version = //p}' $lock)
done
for field in version appVersion; do
    expect "$field in config/chart/Chart.yaml" < <(sed -n "s/^$field: //p" config/chart/Chart.yaml)
done
expect config/kustomization.yaml < <(sed -n 's/^ *newTag: //p' config/kustomization.yaml)
expect "config/*.yaml" < <(sed -nE 's,^ *(app.kubernetes.io/version: |image: .*holdfast:),,p' config/*.yaml)
expect "The first heading of CHANGELOG.md" < <(sed -n '/^## /{s///p;q}' CHANGELOG.md)
for page in README.md docs/*.md; do
    named=$(grep -oP '(/holdfast:|targetRevision: |^version=)\K\d+\.\d+\.\d+(-[\w.]+)?' "$page") || continue
    expect "$page" <<<"$named"
done

if [ $# -gt 0 ] && [ "$1" != "v$version" ]; then
    echo "the tag is $1, but Cargo.toml has $version, whose tag is v$version" >&2
    status=1
fi
exit $status
