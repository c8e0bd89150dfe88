#!/usr/bin/env bash
# Builds the programs of the latest release from git history, for the upgrade tests. Usage: released.sh TARGET_DIR
# They go to TARGET_DIR/released, beside that release's config/. The first release's config/ goes into first/ there.
set -euo pipefail
cd "$(dirname "$0")/.."

RELEASE=530f52b
FIRST=047c8c1
target=$(realpath --canonicalize-missing "$1")
folder=$target/released
[ "$(cat "$folder/commit" 2>/dev/null)" != $RELEASE ] || exit 0

git cat-file -e "$FIRST^{commit}" || { echo "this clone lacks commit $FIRST: run \`git fetch --unshallow\`" >&2 && exit 1; }
rm -rf "$folder"
mkdir -p "$folder/first"
git archive $RELEASE | tar -x -C "$folder"
git archive $FIRST config | tar -x -C "$folder/first"
# Sharing the target folder saves building the dependencies again. A version of their own keeps cargo from taking the
# release's crates for today's.
sed -i 's/^version = "\(.*\)"/version = "\1-released"/' "$folder/Cargo.toml"
# The dependencies are shared only under today's profile. The release's own crates build faster without optimisation.
profile=(--config profile.dev.opt-level=1 --config 'profile.dev.lto="off"')
for crate in agent operator cluster crds; do profile+=(--config "profile.dev.package.holdfast-$crate.opt-level=0"); done
cargo build --manifest-path "$folder/Cargo.toml" --target-dir "$target" "${profile[@]}" --workspace \
    --bin holdfast-agent --bin holdfast-operator
# The next build puts today's programs back in their place.
mv "$target"/debug/holdfast-{agent,operator} "$folder"
echo $RELEASE >"$folder/commit"
