#!/usr/bin/env bash
# Signs SHA256SUMS, which covers every file of a release, and the image and the chart that publish.sh has pushed.
# Usage: sign.sh DIST VERSION IMAGE. With PLAIN_HTTP=1 it talks to a registry that has no TLS.
#
# The signatures are keyless: they name the workflow that runs this, and go into Sigstore's public log. With KEY, the file
# of a private key, Sigstore is not contacted.
set -euo pipefail
dist=$1 version=$2 image=$3
options=(--yes)
[ -z "${KEY:-}" ] || options+=(--key "$KEY" --use-signing-config=false --tlog-upload=false)

cosign sign-blob "${options[@]}" --bundle "$dist/SHA256SUMS.sigstore.json" "$dist/SHA256SUMS"
for name in "$image" "$image/charts/holdfast"; do
    digest=$(skopeo inspect --raw ${PLAIN_HTTP:+--tls-verify=false} "docker://$name:$version" | sha256sum | cut -c1-64)
    cosign sign "${options[@]}" ${PLAIN_HTTP:+--allow-http-registry} "$name@sha256:$digest"
done
