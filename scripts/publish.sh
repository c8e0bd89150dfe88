#!/usr/bin/env bash
# Pushes the image and the chart that `make dist` has written. The chart goes to charts/holdfast below the image's name.
# Usage: publish.sh DIST VERSION IMAGE. With PLAIN_HTTP=1 it talks to a registry that has no TLS.
set -euo pipefail
dist=$1 version=$2 image=$3

# A node never pulls a tag that it has, so one tag must never name two images.
built=$(skopeo inspect --raw "oci-archive:$dist/holdfast-image.tar")
if published=$(skopeo inspect --raw ${PLAIN_HTTP:+--tls-verify=false} "docker://$image:$version" 2>/dev/null) && [ "$published" != "$built" ]; then
    echo "$image:$version is already another image: give this release a version of its own" >&2
    exit 1
fi

skopeo copy --all --preserve-digests ${PLAIN_HTTP:+--dest-tls-verify=false} "oci-archive:$dist/holdfast-image.tar" "docker://$image:$version"
helm push ${PLAIN_HTTP:+--plain-http} "$dist/holdfast-$version.tgz" "oci://$image/charts"
