#!/usr/bin/env bash
# Writes a folder as an OCI archive of one layer, the same bytes each time. Usage: pack.sh FOLDER IMAGE ARCH ARCHIVE
set -euo pipefail
folder=$1 image=$2 arch=$3 archive=$4
layout=$(mktemp -d "$archive.XXXXXX")
trap 'rm -rf "$layout"' EXIT
mkdir -p "$layout/blobs/sha256"
pack=(tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner)

# Stores standard input, and prints the fields that describe it.
blob() {
    cat >"$layout/new"
    local sum
    sum=$(sha256sum <"$layout/new" | cut -c1-64)
    echo "\"mediaType\":\"application/vnd.oci.image.$1\",\"size\":$(stat -c %s "$layout/new"),\"digest\":\"sha256:$sum\""
    mv "$layout/new" "$layout/blobs/sha256/$sum"
}

layer=$("${pack[@]}" -C "$folder" -c . | blob layer.v1.tar)
entrypoint=$([ -e "$folder/pause" ] && echo '["/pause"]' || echo null)
config=$(blob config.v1+json <<EOF
{"architecture":"$arch","os":"linux","config":{"Env":["PATH=/:/bin"],"Entrypoint":$entrypoint},
 "rootfs":{"type":"layers","diff_ids":[${layer##*\"digest\":}]}}
EOF
)
manifest=$(blob manifest.v1+json <<EOF
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":{$config},"layers":[{$layer}]}
EOF
)
cat >"$layout/index.json" <<EOF
{"schemaVersion":2,"manifests":[{$manifest,"platform":{"architecture":"$arch","os":"linux"},
 "annotations":{"io.containerd.image.name":"$image","org.opencontainers.image.ref.name":"${image##*:}"}}]}
EOF
echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
"${pack[@]}" -C "$layout" -cf "$archive" oci-layout index.json blobs
