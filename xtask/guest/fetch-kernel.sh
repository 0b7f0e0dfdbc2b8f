#!/bin/bash
# Fetches one of Debian's cloud kernels.
#
# usage: fetch-kernel.sh OUTPUT_DIR SUITE ARCH VERSION oldest|newest
# VERSION is the start of the kernel's release, such as 6.12 or 6.1.0-50.
# Leaves vmlinuz and modules.img, a disk for /usr/lib/modules, in OUTPUT_DIR.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

out=$1 suite=$2 arch=$3 version=$4 choice=$5
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

mkdir -p apt/{lists,archives}/partial modules/lib/modules
touch apt/status
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
    "${DEBIAN_MIRROR:-http://deb.debian.org}/debian $suite main" >apt/sources.list
apt=(-o "Dir::State=$work/apt" -o "Dir::State::status=$work/apt/status" -o "Dir::Cache=$work/apt"
    -o "Dir::Etc::SourceList=$work/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "APT::Architecture=$arch" -o "APT::Architectures::=$arch" -o Acquire::Languages=none
    -o "APT::Sandbox::User=$(id -un)")
apt-get "${apt[@]}" -qq update
apt-cache "${apt[@]}" pkgnames linux- >names

releases=$(sed -nE "s/^linux-(image|binary)-(${version//./\\.}([.+-].*)?-cloud-$arch)$/\2/p" names | sort -uV)
[[ $releases ]] || { echo "$suite has no cloud kernel $version for $arch" >&2 && exit 1; }
[[ $choice == oldest ]] && release=$(head -n 1 <<<"$releases") || release=$(tail -n 1 <<<"$releases")

# From 6.19 on the kernel and its modules are two packages, and only recent versions keep the second.
mapfile -t packages < <(printf "%s\n" linux-{image,binary,modules}-"$release" | grep -Fxf - names)
apt-get "${apt[@]}" -qq download "${packages[@]}"
for package in ./*.deb; do dpkg-deb -x "$package" unpacked; done

find unpacked -type f \( -name "vmlinuz-$release" -o -name vmlinuz \) -exec cp {} "$out/vmlinuz" ';'
test -s "$out/vmlinuz"
find unpacked -path "*/lib/modules/$release" -prune -exec mv {} modules/lib/modules/ ';'
if [[ -d modules/lib/modules/$release/kernel ]]; then depmod --basedir modules "$release"; fi
mke2fs -q -t ext4 -O ^has_journal -L modules -d modules/lib/modules "$out/modules.img" 1G
