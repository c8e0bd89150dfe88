#!/usr/bin/env bash
# Writes the plain manifests in config/ from the chart. With --check, fails if they differ from it.
set -euo pipefail
cd "$(dirname "$0")/../config"

render() {
    echo "# Generated from chart/templates/$1.yaml by \`make generate\`."
    helm template holdfast chart --kube-version 1.31.0 --show-only "templates/$1.yaml" | sed -e '1d' -e '/^# Source:/d'
}

for template in chart/templates/*.yaml; do
    part=$(basename "$template" .yaml)
    if [ "${1:-}" != --check ]; then
        render "$part" >"$part.yaml"
    elif ! render "$part" | diff "$part.yaml" - || ! grep -qx -- "- $part.yaml" kustomization.yaml; then
        echo "config/$part.yaml has drifted from the chart, or is not in kustomization.yaml: run \`make generate\`" >&2
        exit 1
    fi
done
