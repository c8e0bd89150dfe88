#!/usr/bin/env bash
# Writes everything that a release publishes into TARGET/dist, from the programs that `make dist` has built.
# Usage: dist.sh TARGET VERSION IMAGE PAGE, where IMAGE has no tag and PAGE is the URL of the repository on GitHub.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$1 version=$2 image=$3 page=$4
dist=$target/dist
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -rf "$dist"
mkdir -p "$dist" "$work/image"

sum() { sha256sum <"$1" | cut -c1-64; }

platforms=()
for machine in x86_64 aarch64; do
    arch=$(sed -e s/x86_64/amd64/ -e s/aarch64/arm64/ <<<"$machine")
    programs=$target/$machine-unknown-linux-gnu/release
    tar -xf "$target/holdfast-$arch.tar" -C "$work/image"
    jq '.manifests[0] | del(.annotations)' "$work/image/index.json" >>"$work/manifests"

    plugin=kubectl-holdfast-linux-$arch.tar.gz
    tar -czf "$dist/$plugin" --mtime=@0 --owner=0 --group=0 LICENSE -C "$programs" kubectl-holdfast
    cp "$programs/holdfast-agent" "$dist/holdfast-agent-linux-$arch"
    platforms+=("  - selector: {matchLabels: {os: linux, arch: $arch}}
    uri: $page/releases/download/v$version/$plugin
    sha256: \"$(sum "$dist/$plugin")\"
    bin: kubectl-holdfast")
done

# One image for both architectures is an index of theirs.
index=application/vnd.oci.image.index.v1+json
jq --slurp --compact-output --arg type "$index" '{schemaVersion: 2, mediaType: $type, manifests: .}' "$work/manifests" >"$work/index"
digest=$(sum "$work/index")
cp "$work/index" "$work/image/blobs/sha256/$digest"
jq --null-input --arg type "$index" --arg digest "sha256:$digest" --argjson size "$(stat -c %s "$work/index")" \
    --arg name "$image:$version" --arg tag "$version" '{schemaVersion: 2, manifests: [{mediaType: $type, $digest, $size,
    annotations: {"io.containerd.image.name": $name, "org.opencontainers.image.ref.name": $tag}}]}' >"$work/image/index.json"
tar -cf "$dist/holdfast-image.tar" -C "$work/image" oci-layout index.json blobs

cp -r config "$work"
sed -i "s|repository: localhost/holdfast|repository: $image|" "$work/config/chart/values.yaml"
helm package "$work/config/chart" --version "$version" --app-version "$version" --destination "$dist" >/dev/null
sed -i -e "s|newName: .*|newName: $image|" -e "s|newTag: .*|newTag: \"$version\"|" "$work/config/kustomization.yaml"
kubectl kustomize "$work/config" >"$dist/install.yaml"

# Krew wants the file to have the plugin's name.
cat >"$dist/holdfast.yaml" <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: holdfast
spec:
  version: v$version
  homepage: $page
  shortDescription: Show, explain and move Holdfast's virtual IPs
  description: Says which node has each virtual IP and why, finds what keeps one from working, and moves them for maintenance.
  platforms:
$(printf '%s\n' "${platforms[@]}")
END
(cd "$dist" && sha256sum -- * >"$work/sums" && mv "$work/sums" SHA256SUMS)
