VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
MACHINE ?= $(shell uname -m)
ARCH := $(subst x86_64,amd64,$(subst aarch64,arm64,$(MACHINE)))
# `make dist` needs both: the image's name without a tag, and the URL of the repository on GitHub.
REPOSITORY ?= localhost/holdfast
PAGE ?=
IMAGE ?= $(REPOSITORY):$(VERSION)
TRIPLE := $(MACHINE)-unknown-linux-gnu
TARGET := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET)/$(TRIPLE)/release
# Runs the tests that the arguments choose from cargo's. docs/dev/contributing.md describes ONLY, SHUFFLE and JOBS.
# Dozens of Go programs share the cores, and these settings save what they spend on idle threads and on page faults.
suite = cargo test --workspace --no-run --message-format=json-render-diagnostics $(1) | \
	GOMAXPROCS=1 GODEBUG=madvdontneed=0 $(TARGET)/debug/holdfast-lab suite $(SHUFFLE:%=--shuffle %) $(JOBS:%=--jobs %) $(ONLY)
override CNI_DIR := $(abspath $(CNI_DIR))
export CNI_DIR
override CILIUM_DIR := $(abspath $(CILIUM_DIR))
export CILIUM_DIR
override METALLB_DIR := $(abspath $(METALLB_DIR))
export METALLB_DIR
override KUBE_VIP_DIR := $(abspath $(KUBE_VIP_DIR))
export KUBE_VIP_DIR
ifneq ($(MACHINE),$(shell uname -m))
export CARGO_TARGET_$(shell echo $(TRIPLE) | tr a-z- A-Z_)_LINKER ?= $(MACHINE)-linux-gnu-gcc
endif
export PATH := $(PATH):$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/holdfast/tools/bin

.PHONY: help demo test test-upgrade test-kubeadm test-cni test-kernels test-cilium test-migration test-gateway test-arm64 test-kind lint fuzz simulate replay bench soak soak-egress image quick-image dist generate tools build release

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

demo: ## Download from a Service in the lab while its holders are drained and killed. KEEP=1 leaves a shell in it
	@scripts/tools.sh demo
	cargo build --workspace
	@$(TARGET)/debug/holdfast-lab demo $(if $(KEEP),--keep)

test: tools build ## Run unit tests, the quick simulation and every scenario. ONLY=word picks by name
	scripts/render.sh --check
	promtool test rules config/monitoring/alerts_test.yaml
	export CNI_DIR=; $(call suite)

test-upgrade: tools ## Upgrade a cluster of the latest release, built from git history, under traffic
	scripts/released.sh $(TARGET)
	$(MAKE) build
	export HOLDFAST_RELEASED=$(abspath $(TARGET)/released); $(call suite,--test upgrade)

# With QUICK=1 the image has the programs of the test build, which saves the minutes that a release build takes.
test-kubeadm: build $(if $(QUICK),quick-image,image) ## Test on real kubeadm clusters with real pods, in namespaces. It needs root
	@scripts/tools.sh kubeadm
	export HOLDFAST_IMAGE=$(abspath $(TARGET)/$(if $(QUICK),quick-image,holdfast-$(ARCH)).tar); $(call suite,--test kubeadm)

test-cni: build ## Test beside the real flannel, kube-router and Calico, from the folder CNI_DIR
	@scripts/tools.sh test cni
	$(call suite,--test scenarios) --real-networks

test-kernels: PROGRAMS := --bin holdfast-agent
test-kernels: release ## Test on Debian's 6.1 kernel under qemu, with bonds, VLANs and IPVS. It needs Debian 12 on amd64
	@scripts/tools.sh demo kernels
	cargo build --workspace
	HOLDFAST_AGENT=$(abspath $(RELEASE)/holdfast-agent) cargo test --workspace --test kernels -- --test-threads 1 $(ONLY)

test-cilium: ## Test beside the real Cilium agent, from the folder CILIUM_DIR. It needs root
	@scripts/tools.sh cilium
	cargo build --workspace
	@$(TARGET)/debug/holdfast-lab check-cilium
	cargo test --workspace --test cilium -- --test-threads 1 $(ONLY)

# With no folder at all, every test runs, and fails with what it lacks.
test-migration: NAMED := $(if $(KUBE_VIP_DIR),kube_vip::) $(if $(METALLB_DIR),metallb::) $(if $(CILIUM_DIR),cilium::)
test-migration: tools ## Run docs/migrating.md against the real programs in the folders KUBE_VIP_DIR, METALLB_DIR and CILIUM_DIR
	@$(if $(CILIUM_DIR),scripts/tools.sh cilium)
	cargo build --workspace
	@$(if $(METALLB_DIR),$(TARGET)/debug/holdfast-lab check-metallb)
	cargo test --workspace --test migration -- --test-threads 1 $(or $(ONLY),$(NAMED))

test-gateway: tools ## Test with the real Traefik and the Gateway API, from the folder GATEWAY_DIR
	cargo build --workspace
	GATEWAY_DIR=$(abspath $(GATEWAY_DIR)) cargo test --workspace --test gateway

test-arm64: ## Build the programs for arm64 and run them under qemu. It needs Rust's aarch64 target
	@scripts/tools.sh arm64
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc RUSTFLAGS='-C target-feature=+crt-static' \
		cargo build --locked --target aarch64-unknown-linux-gnu --bins
	scripts/arm64.sh $(TARGET)/aarch64-unknown-linux-gnu/debug $(VERSION)

test-kind: image ## Run Kubernetes' own LoadBalancer tests on kind. It needs Docker
	@scripts/tools.sh kind
	scripts/kind.sh $(TARGET)/holdfast-$(ARCH).tar

lint: ## Check format, lints, licences, versions, scripts, the chart and the workflow
	@scripts/tools.sh lint
	scripts/version.sh
	cargo fmt --all --check
	cargo fmt --manifest-path agent/fuzz/Cargo.toml --check
	cargo clippy --workspace --all-targets -- --deny warnings
	cargo clippy --workspace --test upgrade --test kubeadm --test kernels --test cilium --test migration --test gateway -- --deny warnings
	cargo-deny --log-level error check licenses sources bans
	shellcheck .ci/run scripts/*.sh e2e/kubeadm/* e2e/kernels/* e2e/cilium/* e2e/cni/*
	helm lint --quiet --kube-version 1.31.0 config/chart
	actionlint

# The parsers have no unsafe code, so they need no sanitizer, and stable Rust will do.
fuzz: ## Fuzz each parser that reads the network for five minutes. ONLY=target runs one. It needs cargo-fuzz
	cd agent && for target in $(or $(ONLY),$$(cargo fuzz list)); do \
		cargo fuzz run --release --sanitizer none --codegen-units 16 $$target -- -max_total_time=300 -timeout=10 || exit; \
	done

simulate: release ## Run 100,000 random schedules in virtual time. FIRST and COUNT choose others
	$(RELEASE)/holdfast-lab simulate $(FIRST:%=--first %) $(COUNT:%=--count %)

replay: build ## Print every step of the SCHEDULE that a failure printed
	@$(TARGET)/debug/holdfast-lab replay '$(SCHEDULE)'

bench: release ## Measure failover, speed and memory. ONLY=part runs one part
	@scripts/tools.sh bench kubeadm $(if $(CILIUM_DIR),cilium)
	$(MAKE) image
	@HOLDFAST_IMAGE=$(abspath $(TARGET)/holdfast-$(ARCH).tar) $(RELEASE)/holdfast-lab bench $(ONLY)

soak: release ## Run 30 minutes of churn and faults. MINUTES and SEED change it
	@scripts/tools.sh demo
	$(RELEASE)/holdfast-lab soak $(MINUTES:%=--minutes %) $(SEED:%=--seed %)

soak-egress: release ## Check the source of pods' every packet through 30 minutes of faults. MINUTES and SEED change it
	@scripts/tools.sh demo
	$(RELEASE)/holdfast-lab soak --egress $(MINUTES:%=--minutes %) $(SEED:%=--seed %)

# Linking a program takes minutes, so only those that are needed are built.
image: PROGRAMS := --bin holdfast-agent --bin holdfast-operator
image: release ## Write the image, named IMAGE, to target/holdfast-ARCH.tar
	rm -rf $(RELEASE)/image
	install -D -t $(RELEASE)/image $(RELEASE)/holdfast-agent $(RELEASE)/holdfast-operator
	install -m 644 LICENSE $(RELEASE)/image
	scripts/pack.sh $(RELEASE)/image $(IMAGE) $(ARCH) $(TARGET)/holdfast-$(ARCH).tar

quick-image: build
	rm -rf $(TARGET)/quick-image
	scripts/layer.sh $(TARGET)/quick-image . $(TARGET)/debug/holdfast-agent $(TARGET)/debug/holdfast-operator
	scripts/pack.sh $(TARGET)/quick-image $(IMAGE) $(ARCH) $(TARGET)/quick-image.tar

dist: ## Write a release for amd64 and arm64 to target/dist. It needs REPOSITORY, PAGE and Rust's aarch64 target
	@test -n "$(PAGE)" || { echo "give PAGE=https://github.com/OWNER/NAME and REPOSITORY=REGISTRY/OWNER/NAME" >&2; exit 2; }
	scripts/version.sh
	@scripts/tools.sh release
	for machine in x86_64 aarch64; do \
		HOLDFAST_PUBLISHED_IMAGE=$(IMAGE) $(MAKE) image MACHINE=$$machine \
			PROGRAMS='--bin holdfast-agent --bin holdfast-operator --bin kubectl-holdfast' || exit; \
	done
	scripts/dist.sh $(TARGET) $(VERSION) $(REPOSITORY) $(PAGE)

generate: tools ## Rewrite the definitions, the API reference and the plain manifests
	HOLDFAST_GENERATE=1 cargo test --workspace --test generated
	scripts/render.sh

tools: ## Get the programs that the tests need
	@scripts/tools.sh test

build: ## Build everything for testing
	cargo build --workspace --all-targets

release: ## Build static programs
	RUSTFLAGS='-C target-feature=+crt-static' cargo build --release --locked --workspace --target $(TRIPLE) $(PROGRAMS)
