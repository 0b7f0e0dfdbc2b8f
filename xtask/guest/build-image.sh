#!/bin/bash
# Builds the guests' root image and fetches their kernels. Runs as root.
#
# usage: build-image.sh OUTPUT_DIR "PACKAGE..." VERSION=KERNEL_METAPACKAGE...
# Leaves root.img and one vmlinuz-VERSION for each kernel in OUTPUT_DIR.
set -euo pipefail

out=$1
packages=$2
shift 2
root=$out/root
mirror=${DEBIAN_MIRROR:-http://deb.debian.org}
trap 'rm -rf --one-file-system "$root"' EXIT

mmdebstrap --mode=root --variant=apt --include="$packages" \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*/*' \
    --dpkgopt='path-include=/usr/share/man/man[1-8]/ls.*' \
    --skip=cleanup/apt/lists bookworm "$root" \
    "deb $mirror/debian bookworm main" \
    "deb $mirror/debian-security bookworm-security main"

# Kernels are unpacked, not installed: they boot without the initramfs that installing would build.
apt=(-o "Dir=$root" -o "Dir::State::status=$root/var/lib/dpkg/status" -o APT::Sandbox::User=root)
for kernel in "$@"; do
    package=$(apt-cache "${apt[@]}" depends "${kernel#*=}" | awk '/Depends: linux-image/ { print $2 }')
    release=${package#linux-image-}
    unpacked=$root/tmp/kernel
    mkdir -p "$unpacked" "$root/usr/lib/modules"
    (cd "$unpacked" && apt-get "${apt[@]}" -qq download "$package" && dpkg-deb -x ./*.deb .)
    find "$unpacked" -path "*/lib/modules/$release" -prune -exec mv {} "$root/usr/lib/modules/" ';'
    mv "$unpacked/boot/vmlinuz-$release" "$out/vmlinuz-${kernel%%=*}"
    rm -r "$unpacked"
    chroot "$root" depmod "$release"
done

chroot "$root" bash -euo pipefail <<'SETUP'
rm -rf /etc/dpkg/dpkg.cfg.d/99mmdebstrap /var/lib/apt/lists/*
useradd --create-home --shell /bin/bash --uid 1000 dev
useradd --create-home --shell /bin/bash --uid 1001 other
echo guest >/etc/hostname
printf '127.0.0.1 localhost guest\n::1 localhost\n' >/etc/hosts
rm -f /etc/resolv.conf
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
systemd-machine-id-setup
systemctl --quiet disable systemd-resolved nscd prometheus ssh apparmor
# Nothing that would spend emulated CPU time behind a test's back.
rm -f /etc/systemd/system/timers.target.wants/*
systemctl --quiet mask getty.target serial-getty@.service e2scrub_reap.service ldconfig.service
python3 -m compileall -q /usr/lib/python3.11/test/{support,test_os.py,test_shutil.py,test_socket.py}

# All else that a guest does comes from its payload disk, so that it can change without a rebuild.
cat >/sbin/guest-init <<'INIT'
#!/bin/sh -e
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
modprobe -a virtio_pci virtio_blk
mount /dev/vda /usr/local
exec /usr/local/guest/init
INIT
chmod +x /sbin/guest-init
SETUP

mke2fs -q -t ext4 -O ^has_journal -d "$root" "$out/root.img" 6G
chown --reference="$out" "$out"/root.img "$out"/vmlinuz-*
