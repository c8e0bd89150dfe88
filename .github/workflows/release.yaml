# Publishes a tag, under the name of whichever repository this runs in.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/ci.yaml
  publish:
    needs: test
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install 1.95 --target aarch64-unknown-linux-gnu && rustup default 1.95
    - name: Check the tag and the advisories
      run: |
        grep --quiet --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml ||
          { echo "Cargo.toml has another version than $GITHUB_REF_NAME" >&2; exit 1; }
        scripts/tools.sh release
        echo "$HOME/.cache/holdfast/tools/bin" >>"$GITHUB_PATH"
        PATH=$PATH:$HOME/.cache/holdfast/tools/bin cargo-deny check advisories
    - name: Build
      run: make dist "REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}" "PAGE=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
    - name: Publish
      run: |
        skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        scripts/publish.sh target/dist "${GITHUB_REF_NAME#v}" "ghcr.io/${GITHUB_REPOSITORY,,}"
        gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
