#!/usr/bin/env bash
# Runs Kubernetes' own LoadBalancer tests against Holdfast, on a kind cluster that it makes and deletes.
# Usage: kind.sh ARCHIVE, where the archive has the image that config/ names. It needs Docker on Linux.
set -euo pipefail
archive=$(realpath "$1")
cd "$(dirname "$0")/.."
cluster=holdfast-$$
work=$(mktemp -d)
export KUBECONFIG=$work/kubeconfig

finish() {
    local status=$?
    if [ $status != 0 ]; then
        kubectl get vippools,vipassignments,vipnodes --output wide || true
        for workload in $(kubectl get pods --namespace holdfast-system --output name); do
            kubectl logs --namespace holdfast-system --prefix --tail 200 "$workload" || true
        done
    fi
    kind delete cluster --name $cluster
    rm -rf "$work"
}
trap finish EXIT

kind create cluster --name $cluster --wait 5m --image "kindest/node:v$(sed -n 's/^KUBERNETES=//p' scripts/tools.sh)" --config - <<END
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes: [{role: control-plane}, {role: worker}, {role: worker}, {role: worker}]
END
kind load image-archive --name $cluster "$archive"
kubectl apply --kustomize config
kubectl wait --for condition=Established --timeout 1m --filename config/crds

# This machine is on the nodes' bridge, so the tests reach the addresses from outside. Docker counts up from the
# bottom of the subnet, and the pool is at its top.
subnet=$(docker network inspect kind | jq --raw-output 'first(.[0].IPAM.Config[].Subnet | select(contains(":") | not))')
[[ $subnet == *.0.0/16 ]] || { echo "Docker's network \"kind\" is $subnet, and this script needs a /16" >&2 && exit 1; }
kubectl apply --filename - <<END
apiVersion: holdfast.dev/v1alpha1
kind: VipPool
metadata: {name: kind}
spec:
  addresses: [${subnet%.0.0/16}.255.128/26]
END
kubectl wait --for condition=Ready --timeout 5m vippool/kind

ginkgo --procs 4 --timeout 75m --no-color --fail-on-empty --focus '\[sig-network\] LoadBalancers' "$(command -v e2e.test)" -- \
    --kubeconfig "$KUBECONFIG" --provider skeleton
