#!/usr/bin/env bash
# Writes everything that a release publishes into TARGET/dist, from the programs that `make dist` has built.
# Usage: dist.sh TARGET VERSION IMAGE PAGE, where IMAGE has no tag and PAGE is the URL of the repository on GitHub.
# The plugins for macOS and Windows are built on those systems, and are taken from TARGET/plugins/OS-ARCH/ if they are there.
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
# Packs the plugin, and describes it for krew. Usage: add_plugin OS ARCH PROGRAM
add_plugin() {
    local archive=kubectl-holdfast-$1-$2.tar.gz folder=$work/$1-$2 name=${3##*/}
    # A file loses its mode on the way from one job of a workflow to another.
    install -D -m 755 -t "$folder" "$3"
    install -m 644 LICENSE "$folder"
    tar -czf "$dist/$archive" --mtime=@0 --owner=0 --group=0 -C "$folder" LICENSE "$name"
    platforms+=("  - selector: {matchLabels: {os: $1, arch: $2}}
    uri: $page/releases/download/v$version/$archive
    sha256: \"$(sum "$dist/$archive")\"
    bin: $name")
}

for machine in x86_64 aarch64; do
    arch=$(sed -e s/x86_64/amd64/ -e s/aarch64/arm64/ <<<"$machine")
    programs=$target/$machine-unknown-linux-gnu/release
    tar -xf "$target/holdfast-$arch.tar" -C "$work/image"
    jq '.manifests[0] | del(.annotations)' "$work/image/index.json" >>"$work/manifests"

    cp "$programs/holdfast-agent" "$dist/holdfast-agent-linux-$arch"
    add_plugin linux "$arch" "$programs/kubectl-holdfast"
done
for platform in darwin-amd64 darwin-arm64 windows-amd64; do
    program=$target/plugins/$platform/kubectl-holdfast
    [[ $platform != windows-* ]] || program+=.exe
    if [ -d "$target/plugins" ]; then
        add_plugin "${platform%-*}" "${platform#*-}" "$program"
    else
        echo "leaving out the plugin for $platform, because there is no $target/plugins" >&2
    fi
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

# A Rust program does not record its crates, so a scan of the image would find none.
sbom=$dist/holdfast.spdx.json
SYFT_CHECK_FOR_APP_UPDATE=false syft scan file:Cargo.lock --quiet --source-name holdfast --source-version "$version" --output "spdx-json=$sbom"
grep --quiet 'pkg:cargo/kube@' "$sbom" || { echo "$sbom does not list the crates" >&2 && exit 1; }

(cd "$dist" && sha256sum -- * >"$work/sums" && mv "$work/sums" SHA256SUMS)
