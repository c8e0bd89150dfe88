#!/usr/bin/env bash
# Writes the plain manifests in config/ from the chart, so that the two cannot differ.
set -euo pipefail
cd "$(dirname "$0")/../config"
for part in namespace rbac admission agent operator; do
    {
        echo "# Generated from chart/templates/$part.yaml by \`make generate\`."
        helm template holdfast chart --kube-version 1.31.0 --show-only "templates/$part.yaml" | sed -e '1d' -e '/^# Source:/d'
    } >"$part.yaml"
done
