#!/bin/sh
# build.sh DIRECTORY KUBE_SCHEDULER: write gpuslice.tar and kube-scheduler.tar, with buildah.
# The base comes from debootstrap, so no image registry is needed. BASE_ROOT reuses a built one.
set -eu
out=$1
checkout=$(cd "$(dirname "$0")/../.." && pwd)
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$out/storage" --runroot "$out/run" --storage-driver vfs "$@"; }

root=${BASE_ROOT:-$out/root}
[ -d "$root" ] ||
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$root"
rm -f "$root"/var/cache/apt/archives/*.deb
base=$(buildah from scratch)
buildah add --quiet "$base" "$root" /
buildah commit --quiet --rm "$base" localhost/base

# pip trusts what this host trusts, in case a mirror has a certificate of its own.
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' > "$out/pip.conf"
buildah build --pull-never --build-arg BASE_IMAGE=localhost/base --tag localhost/gpuslice:test \
    --volume "$out/pip.conf:/etc/pip.conf:ro" \
    --volume /etc/ssl/certs/ca-certificates.crt:/etc/ssl/certs/ca-certificates.crt:ro "$checkout"

# conda-forge's binary needs the system's loader.
scheduler=$(buildah from --pull-never localhost/base)
buildah add --quiet "$scheduler" "$(realpath "$2")" /usr/local/bin/kube-scheduler
buildah config --env PATH=/usr/local/bin "$scheduler"
buildah commit --quiet --rm "$scheduler" localhost/kube-scheduler:test

for image in gpuslice kube-scheduler; do
    buildah push --quiet localhost/$image:test "docker-archive:$out/$image.tar:localhost/$image:test"
done
rm -rf "$out/storage"
