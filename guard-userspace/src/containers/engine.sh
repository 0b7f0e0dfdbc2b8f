#!/bin/sh
# The first process of an engine's namespaces. All in them ends with it.
#
# usage: engine.sh STORE AGENT_GUARD NAME_SERVER
# Descriptor 3 is Docker's socket. A line on standard input says that the network is up, and its end that the run is over.
# shellcheck disable=SC2016
store=$1 guard=$2 name_server=$3

# Docker needs a /run of its own, and the containers' runtime needs the guard's.
resolv_conf=$(realpath /etc/resolv.conf)
search=$(grep -E '^(search|domain|options)' "$resolv_conf" || true)
mount -n --mkdir -t tmpfs -o mode=755 engine "$store/run"
mount -n --mkdir --rbind /run/agent-guard "$store/run/agent-guard"
mount -n --move "$store/run" /run
mkdir -p /run/bin /run/namespaces "${resolv_conf%/*}"
printf 'nameserver %s\n%s\n' "$name_server" "$search" >/run/engine-resolv.conf
[ -e "$resolv_conf" ] || : >"$resolv_conf"
mount -n --bind /run/engine-resolv.conf "$resolv_conf"
# runc then makes no cgroup, which would be refused.
mount -n -o remount,bind,ro /sys/fs/cgroup
# And Docker asks for no AppArmor profile.
[ ! -d /sys/kernel/security ] || mount -n -t tmpfs engine /sys/kernel/security

# Docker finds these before the real programs.
wrap() {
    printf '#!/bin/sh\n%s\n' "$2" >"/run/bin/$1"
    chmod +x "/run/bin/$1"
}
wrap runc 'exec "$ENGINE_GUARD" internal runtime "$ENGINE_STORE" "$@"'
wrap modprobe true
wrap containerd 'echo "[plugins.\"io.containerd.internal.v1.opt\"]
path = \"/run/opt\"" >>"$2"; exec '"$(command -v containerd)"' "$@"'
echo '{}' >/run/daemon.json
export PATH="/run/bin:$PATH" ENGINE_GUARD="$guard" ENGINE_STORE="$store"
export HOME=/run XDG_RUNTIME_DIR=/run TMPDIR=/run DOCKER_HOST="unix://$store/docker.sock"
echo ready
read -r _

LISTEN_FDS=1 sh -c 'LISTEN_PID=$$ exec "$@"' sh dockerd --host fd:// --rootless --config-file /run/daemon.json \
    --data-root "$store/data" --storage-driver fuse-overlayfs --log-level warn >&2 &
docker=$!
exec 3<&- 4<&0
{
    cat <&4 >/dev/null
    docker ps --all --quiet | xargs --no-run-if-empty docker rm --force --volumes >&2 || true
    kill "$docker"
} &
# Meanwhile the shell reaps every orphan. If Docker fails, its clients are refused from here on.
wait "$docker"
