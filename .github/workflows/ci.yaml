name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  # The parts of .ci/run, each on a machine of its own. Here there is time to test the image of a release build.
  test:
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-upgrade, test-kubeadm]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
    - uses: actions/checkout@v4
      # The upgrade tests build an earlier commit.
      with: {fetch-depth: 0}
    - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
    - run: sudo modprobe br_netfilter
    # The kubeadm clusters need root.
    - run: sudo --preserve-env env "PATH=$PATH" CARGO_INCREMENTAL=0 make ${{ matrix.target }}
