#!/bin/sh
# Debian 12's containerd reads no CDI spec. This unpacks Debian 13's for the tests, from the
# mirror that apt already uses, and installs nothing.
set -eu
target=${XDG_CACHE_HOME:-$HOME/.cache}/gpuslice/containerd
containerd --version | grep -q ' v\?1\.[0-6]\.' || exit 0
[ ! -d "$target" ] || exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
mkdir -p lists/partial
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Component: main' | head -n 1)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >list
set -- -qq -o Dir::Etc::SourceList="$work/list" -o Dir::Etc::SourceParts=- \
    -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)"
apt-get "$@" update
apt-get "$@" download containerd/trixie
dpkg-deb --extract containerd_*.deb unpacked
mkdir -p "${target%/*}"
mv unpacked/usr/bin "$target"
