# Publishes a tag, under the name of whichever repository this runs in.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
    - uses: actions/checkout@v4
    - run: scripts/version.sh "$GITHUB_REF_NAME"
  test:
    needs: version
    uses: ./.github/workflows/ci.yaml
  # This job has never been run, so `publish` does not wait for it. Add it to `needs` there once it has passed.
  kind:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install 1.95 && rustup default 1.95
    - run: make test-kind
  plugin:
    needs: version
    strategy:
      matrix:
        include:
        - {platform: darwin-amd64, runner: macos-14, triple: x86_64-apple-darwin}
        - {platform: darwin-arm64, runner: macos-14, triple: aarch64-apple-darwin}
        # Linked statically, it needs no Visual C++ runtime.
        - {platform: windows-amd64, runner: windows-2022, triple: x86_64-pc-windows-msvc, suffix: .exe, flags: -C target-feature=+crt-static}
    runs-on: ${{ matrix.runner }}
    defaults:
      run: {shell: bash}
    env:
      PROGRAM: target/${{ matrix.triple }}/release/kubectl-holdfast${{ matrix.suffix }}
      RUSTFLAGS: ${{ matrix.flags }}
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install 1.95 --no-self-update --target ${{ matrix.triple }} && rustup default 1.95
    - run: cargo build --release --locked --package kubectl-holdfast --target ${{ matrix.triple }}
    - run: '"$PROGRAM" --version'
      # The macOS machine is arm64.
      if: matrix.platform != 'darwin-amd64'
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ matrix.platform }}
        path: ${{ env.PROGRAM }}
        if-no-files-found: error
  publish:
    needs: [test, plugin]
    runs-on: ubuntu-24.04
    # With the id-token, cosign signs in this workflow's name, and there is no key to keep.
    permissions: {contents: write, packages: write, id-token: write}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - uses: actions/download-artifact@v4
      with: {path: target/plugins}
    - run: rustup toolchain install 1.95 --target aarch64-unknown-linux-gnu && rustup default 1.95
    - name: Check the advisories
      run: |
        scripts/tools.sh release arm64
        echo "$HOME/.cache/holdfast/tools/bin" >>"$GITHUB_PATH"
        PATH=$PATH:$HOME/.cache/holdfast/tools/bin cargo-deny check advisories
    - name: Build
      run: |
        make dist "REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}" "PAGE=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
        scripts/arm64.sh target/aarch64-unknown-linux-gnu/release "${GITHUB_REF_NAME#v}"
    - name: Publish
      run: |
        skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        cosign login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        scripts/publish.sh target/dist "${GITHUB_REF_NAME#v}" "ghcr.io/${GITHUB_REPOSITORY,,}"
        scripts/sign.sh target/dist "${GITHUB_REF_NAME#v}" "ghcr.io/${GITHUB_REPOSITORY,,}"
        gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
