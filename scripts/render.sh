#!/usr/bin/env bash
# Writes the plain manifests in config/ from the chart, and the chart's copy of the alerts. With --check, fails if they differ.
set -euo pipefail
cd "$(dirname "$0")/../config"

# Releases of Helm differ in their blank lines. Labels that name Helm would be untrue here.
render() {
    echo "# Generated from chart/templates/$1.yaml by \`make generate\`."
    helm template holdfast chart --namespace default --kube-version 1.31.0 --show-only "templates/$1.yaml" |
        sed -E -e '1d' -e '/^# Source:|^ *$|helm.sh\/chart:|app.kubernetes.io\/managed-by:/d'
}

# Makes a file hold what comes on standard input, or checks that it does.
keep() {
    if [ "$mode" != --check ]; then
        cat >"$1"
    elif ! diff "$1" -; then
        echo "config/$1 has drifted from its source: run \`make generate\`" >&2
        exit 1
    fi
}

mode=${1:-}
keep chart/files/alerts.yaml <monitoring/alerts.yaml
sed -nE 's/^- ([a-z]+)\.yaml$/\1/p' kustomization.yaml | while read -r part; do
    render "$part" | keep "$part.yaml"
done
