#!/bin/bash
# Builds a root image for guests. Runs as root.
#
# usage: build-image.sh OUTPUT_DIR SUITE ARCH "PACKAGE..."
# Leaves root.img in OUTPUT_DIR.
set -euo pipefail

out=$1 suite=$2 arch=$3 packages=$4
root=$out/root
mirror=${DEBIAN_MIRROR:-http://deb.debian.org}
trap 'rm -rf --one-file-system "$root"' EXIT

bootstrap() {
    mmdebstrap --mode=root --architectures="$arch" --include="$packages" "$@" \
        --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
        --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*/*' \
        --dpkgopt='path-include=/usr/share/man/man[1-8]/ls.*' \
        "$suite" "$root" \
        "deb $mirror/debian $suite main" \
        "deb $mirror/debian-security $suite-security main"
    rm -f "$root/etc/dpkg/dpkg.cfg.d/99mmdebstrap"
}

install_packages() {
    bootstrap --variant=apt
    chroot "$root" bash -euo pipefail <<'SETUP'
systemd-machine-id-setup
systemctl --quiet disable systemd-resolved nscd prometheus ssh apparmor \
    nfs-server nfs-client.target nfs-blkmap rpcbind.service rpcbind.socket smbd nmbd
# Nothing that would spend emulated CPU time behind a test's back.
rm -f /etc/systemd/system/timers.target.wants/*
systemctl --quiet mask getty.target serial-getty@.service e2scrub_reap.service ldconfig.service \
    grub-common.service
python3 -m compileall -q /usr/lib/python3.*/test/{support,test_os.py,test_shutil.py,test_socket.py}
SETUP
}

# This machine can't run another architecture's maintainer scripts, so this does what guests need
# of them.
unpack_packages() {
    bootstrap --variant=extract --include='?essential' --include=mawk
    cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
    cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
    cp "$root/usr/share/libc-bin/nsswitch.conf" "$root/etc/"
    install -m 640 /dev/null "$root/etc/shadow"
    ln -s mawk "$root/usr/bin/awk"
    ln -s gcc "$root/usr/bin/cc"
    ln -sfn /run "$root/var/run"
    mkdir -p "$root"/{mnt,opt,srv,usr/local,var/log}
}

if [[ $arch == "$(dpkg --print-architecture)" ]]; then install_packages; else unpack_packages; fi

useradd --prefix "$root" --create-home --user-group --shell /bin/bash --uid 1000 dev
useradd --prefix "$root" --create-home --user-group --shell /bin/bash --uid 1001 other
echo guest >"$root/etc/hostname"
printf '127.0.0.1 localhost guest\n::1 localhost\n' >"$root/etc/hosts"
rm -f "$root/etc/resolv.conf"
echo 'nameserver 127.0.0.1' >"$root/etc/resolv.conf"
mkdir -p "$root/usr/lib/modules"

# All else that a guest does comes from its payload disk, so that it can change without a rebuild.
cat >"$root/usr/sbin/guest-init" <<'INIT'
#!/bin/sh -e
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
# The disks appear in any order.
until findfs LABEL=payload && findfs LABEL=modules; do sleep 0.1; done >/dev/null 2>&1
mount LABEL=payload /usr/local
mount LABEL=modules /usr/lib/modules
exec /usr/local/guest/init
INIT
chmod +x "$root/usr/sbin/guest-init"

# The kernel finds its root by the partition's id.
truncate -s 7G "$out/root.img"
printf 'label: dos\nlabel-id: 0x600d600d\nstart=1MiB\n' | sfdisk --quiet "$out/root.img"
mke2fs -q -t ext4 -O ^has_journal -E offset=1048576 -d "$root" "$out/root.img" 6G
chown --reference="$out" "$out/root.img"
