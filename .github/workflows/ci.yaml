name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
    - uses: actions/checkout@v4
      # The upgrade tests build an earlier commit.
      with: {fetch-depth: 0}
    - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
    # The kubeadm clusters need root.
    - run: sudo --preserve-env env "PATH=$PATH" bash .ci/run
