#!/usr/bin/env bash
# Gets what a target needs. Usage: tools.sh GROUP..., where a group is demo, test, kubeadm, cni, kernels, cilium,
# arm64, kind, bench, lint or release.
#
# A program on PATH is used as it is. System packages come from apt. The rest goes into a cache, from conda-forge
# if micromamba is there, and else from its makers' releases.
set -euo pipefail

KUBERNETES=1.34.3
cache=${XDG_CACHE_HOME:-$HOME/.cache}/holdfast
tools=$cache/tools
PATH=$PATH:/usr/sbin:/sbin:/usr/lib/frr:/usr/lib/cni:$tools/bin
arch=$(uname -m | sed -e s/x86_64/amd64/ -e s/aarch64/arm64/)

# Each entry is a program and its package.
from_apt=(cc:build-essential curl:curl ip:iproute2 nft:nftables conntrack:conntrack setpriv:util-linux ping:iputils-ping)
fetched=(etcd:etcd "kube-apiserver:kubernetes-server=$KUBERNETES" "kube-proxy:kubernetes-node=$KUBERNETES"
    "kubectl:kubernetes-client=$KUBERNETES")
for group in "$@"; do
    case $group in
    demo) ;;
    test)
        from_apt+=(iptables:iptables bird:bird2 bgpd:frr portmap:containernetworking-plugins faketime:faketime jq:jq lua5.4:lua5.4)
        from_apt+=(dnsmasq:dnsmasq-base)
        fetched+=("kubeadm:kubernetes-node=$KUBERNETES" helm:kubernetes-helm helm3: helm4: promtool: prometheus: miniupnpd: dhcpd: kea-dhcp4:)
        ;;
    kubeadm)
        from_apt+=(containerd:containerd runc:runc ptp:containernetworking-plugins bird:bird2 iptables:iptables)
        fetched+=(etcdctl:etcd helm:kubernetes-helm {kubeadm,kubelet}":kubernetes-node=$KUBERNETES"
            kube-{controller-manager,scheduler}":kubernetes-server=$KUBERNETES")
        ;;
    cni) from_apt+=(ipset:ipset) ;;
    kernels)
        from_apt+=(iptables:iptables ipset:ipset modprobe:kmod cpio:cpio)
        fetched+=(lab-qemu:)
        ;;
    release)
        from_apt+=(aarch64-linux-gnu-gcc:crossbuild-essential-arm64 skopeo:skopeo jq:jq)
        fetched+=(helm:kubernetes-helm cargo-deny:cargo-deny cosign:cosign=3 syft:syft)
        ;;
    arm64) from_apt+=(aarch64-linux-gnu-gcc:crossbuild-essential-arm64 qemu-aarch64:qemu-user) ;;
    kind)
        from_apt+=(jq:jq)
        fetched+=(kind:kubernetes-kind e2e.test: ginkgo:)
        ;;
    cilium)
        from_apt+=(iptables:iptables)
        fetched+=(helm:kubernetes-helm)
        ;;
    bench) from_apt+=(keepalived:keepalived conntrackd:conntrackd bird:bird2 iptables:iptables) ;;
    lint)
        from_apt+=(shellcheck:shellcheck)
        fetched+=(helm:kubernetes-helm cargo-deny:cargo-deny actionlint:actionlint)
        ;;
    *) echo "there is no group of tools named $group" >&2 && exit 2 ;;
    esac
done

has() { command -v "$1" >/dev/null; }

lacking() {
    for entry in "$@"; do has "${entry%%:*}" || echo "$entry"; done
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Takes one program out of a tar.gz.
unpack() {
    curl --fail --silent --show-error --location "$2" | tar -xz -C "$tools/bin" --transform 's|.*/||' --wildcards "*$1"
}

# Installing these of Debian's packages would start a server. Usage: take_from_package PACKAGE PATH
take_from_package() {
    (cd "$cache" && apt-get -qq download "$1" && dpkg --fsys-tarfile "$1"_*.deb |
        tar -x -C "$tools/bin" --strip-components 3 "./$2" && rm "$1"_*.deb)
}

# The chart is tested with both major releases of Helm. Usage: get_helm NAME VERSION
get_helm() {
    if has micromamba; then
        micromamba create --yes --quiet --prefix "$cache/$1" --channel conda-forge "kubernetes-helm=$2"
        ln -sf "$cache/$1/bin/helm" "$tools/bin/$1"
    else
        curl --fail --silent --show-error --location "https://get.helm.sh/helm-v$2-linux-$arch.tar.gz" |
            tar -xz -C "$tools/bin" --transform "s|.*|$1|" --wildcards '*/helm'
    fi
}

# Unpacks Debian's packages into the working directory, with those that they need and this machine lacks.
extract_here() {
    apt-get --simulate install --reinstall --no-install-recommends "$@" | awk '/^Inst/ { print $2 }' |
        xargs apt-get -qq download || return
    for package in *.deb; do dpkg --extract "$package" . && rm "$package"; done
}

# Installing Kea would start it.
get_kea() {
    local root=$cache/kea
    mkdir -p "$root" && cd "$root" && extract_here kea-dhcp4-server || return
    cat >"$tools/bin/kea-dhcp4" <<END
#!/bin/sh
LD_LIBRARY_PATH=$root/usr/lib/$(uname -m)-linux-gnu exec $root/usr/sbin/kea-dhcp4 "\$@"
END
    chmod +x "$tools/bin/kea-dhcp4"
}

# Unpacks Debian's qemu, busybox and 6.1 kernel into a folder. Installing them could remove packages, and would add a kernel
# to this machine.
get_guest() {
    local root=$cache/guest kernel
    kernel=$(apt-cache search --names-only '^linux-image-6\.1\.0-[0-9]+-amd64$' | cut -d' ' -f1 | sort -V | tail -n 1)
    mkdir -p "$root" && cd "$root" || return
    apt-get -qq download "${kernel:?apt has no Linux 6.1, which is in Debian 12}" || return
    extract_here qemu-system-x86 busybox-static || return
    depmod --basedir . "${kernel#linux-image-}" || return
    cat >"$tools/bin/lab-qemu" <<END
#!/bin/sh
export LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$root/usr/lib/x86_64-linux-gnu/qemu
exec $root/usr/bin/qemu-system-x86_64 -L $root/usr/share/qemu -L $root/usr/share/seabios "\$@"
END
    chmod +x "$tools/bin/lab-qemu"
}

# Usage: get_program NAME URL
get_program() {
    curl --fail --silent --show-error --location --remove-on-error --output "$tools/bin/$1" "$2" && chmod +x "$tools/bin/$1"
}

download() {
    local github=https://github.com
    case $1 in
    etcd*) unpack "/$1" "$github/etcd-io/etcd/releases/download/v3.6.5/etcd-v3.6.5-linux-$arch.tar.gz" ;;
    helm) unpack /helm "https://get.helm.sh/helm-v3.19.0-linux-$arch.tar.gz" ;;
    helm3) get_helm helm3 3.19.0 ;;
    helm4) get_helm helm4 4.2.0 ;;
    lab-qemu) (get_guest) ;;
    actionlint) unpack actionlint "$github/rhysd/actionlint/releases/download/v1.7.7/actionlint_1.7.7_linux_$arch.tar.gz" ;;
    cosign) get_program cosign "$github/sigstore/cosign/releases/download/v3.0.4/cosign-linux-$arch" ;;
    syft) unpack syft "$github/anchore/syft/releases/download/v1.44.0/syft_1.44.0_linux_$arch.tar.gz" ;;
    kind) get_program kind "$github/kubernetes-sigs/kind/releases/download/v0.31.0/kind-linux-$arch" ;;
    e2e.test | ginkgo) unpack "/$1" "https://dl.k8s.io/release/v$KUBERNETES/kubernetes-test-linux-$arch.tar.gz" ;;
    cargo-deny) cargo install --locked --root "$tools" cargo-deny ;;
    miniupnpd) take_from_package miniupnpd-nftables usr/sbin/miniupnpd ;;
    dhcpd) take_from_package isc-dhcp-server usr/sbin/dhcpd ;;
    kea-dhcp4) (get_kea) ;;
    promtool | prometheus)
        take_from_package prometheus "usr/bin/$1" ||
            unpack "/$1" "$github/prometheus/prometheus/releases/download/v3.5.0/prometheus-3.5.0.linux-$arch.tar.gz"
        ;;
    *) get_program "$1" "https://dl.k8s.io/release/v$KUBERNETES/bin/linux/$arch/$1" ;;
    esac
}

mapfile -t packages < <(lacking "${from_apt[@]}" | cut -d: -f2 | sort -u)
if has apt-get && { [ ${#packages[@]} -gt 0 ] || lacking "${fetched[@]}" | grep -qE "prom|miniupnpd|dhcp|qemu"; }; then
    echo "installing with apt: ${packages[*]}"
    as_root apt-get -qq update || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends "${packages[@]}" >/dev/null || true
fi

mapfile -t packages < <(lacking "${fetched[@]}" | cut -d: -f2 | grep . | sort -u)
if has micromamba && [ ${#packages[@]} -gt 0 ]; then
    echo "installing from conda-forge: ${packages[*]}"
    # micromamba creates an environment only where there is no folder, and adds only to one that it created.
    [ -d "$tools/conda-meta" ] || rm -rf "$tools"
    verb=$([ -d "$tools" ] && echo install || echo create)
    micromamba "$verb" --yes --quiet --prefix "$tools" --channel conda-forge "${packages[@]}" || true
fi

mkdir -p "$tools/bin"
for entry in $(lacking "${fetched[@]}"); do
    echo "fetching ${entry%%:*}"
    download "${entry%%:*}" || true
done

missing=$(
    lacking cargo: | sed 's|:.*|: install Rust 1.95 or later with rustup|'
    lacking "${from_apt[@]}" | sed -E "s|:(.*)|: install your system's package, which on Debian is \1|"
    lacking "${fetched[@]}" | sed "s|:.*|: put its makers' release on PATH, or install micromamba and try again|"
)
[ -z "$missing" ] || { printf 'These programs cannot be had:\n%s\n' "$missing" >&2 && exit 1; }
