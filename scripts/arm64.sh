#!/usr/bin/env bash
# Runs the static arm64 programs under qemu's emulation of user space. Usage: arm64.sh FOLDER VERSION
# That emulation does not pass on nftables' netlink messages, so the agent is not asked to hold an address.
set -euo pipefail
folder=$1 version=$2

# Usage: prints TEXT PROGRAM ARGUMENT...
prints() {
    local output
    output=$(timeout 60 qemu-aarch64 "$folder/$2" "${@:3}")
    if [[ $output != *"$1"* ]]; then
        printf '%s\n' "\`${*:2}\` does not print \"$1\", but:" "$output" >&2
        exit 1
    fi
    echo "ok: ${*:2}"
}

for program in holdfast-agent holdfast-operator kubectl-holdfast; do
    prints " $version" $program --version
done
for distribution in kubeadm rke2 k3s talos cluster-api; do
    prints --address=192.0.2.40 holdfast-agent manifest --distribution $distribution --address 192.0.2.40
done
prints kubectl-holdfast kubectl-holdfast completion bash
