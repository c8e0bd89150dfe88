name: CI
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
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
  image:
    if: startsWith(github.ref, 'refs/tags/')
    needs: test
    strategy:
      matrix:
        include:
        - {arch: amd64, runner: ubuntu-24.04}
        - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install 1.95 && rustup default 1.95
    - run: make image
    - uses: actions/upload-artifact@v4
      with:
        name: holdfast-${{ matrix.arch }}
        path: target/holdfast-${{ matrix.arch }}.tar
