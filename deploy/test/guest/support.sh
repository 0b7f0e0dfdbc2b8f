# shellcheck shell=bash
# What the checks share. The policy `fleet` allows all but /srv/{secret,frozen,asked}.

set_up() {
    install -d -o dev /srv/work
    echo hunter2 | tee /srv/{secret,frozen,asked} >/dev/null
    chmod 666 /srv/{secret,frozen,asked}
    # Indexing man pages is slow under emulation, and isn't the package's work.
    rm -f /var/lib/man-db/auto-update
}

equals() {
    [[ $1 == "$2" ]] || { echo "expected '$2', got '$1'" >&2 && return 1; }
}

contains() {
    [[ $1 == *"$2"* ]] || { echo "expected '$2' in: $1" >&2 && return 1; }
}

# `! COMMAND` would be exempt from `set -e`.
fails() {
    if "$@"; then echo "succeeded: $*" >&2 && return 1; fi
}

eventually() {
    local deadline=$((SECONDS + 300))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { "$@"; return; }
        sleep 0.5
    done
}

as_dev() {
    HOME=/home/dev setpriv --reuid dev --regid dev --init-groups env -C /srv/work "$@"
}

# guarded AGENT [OPTION...] -- COMMAND...
guarded() {
    as_dev agent-guard run --policy fleet --agent "$@"
}

secret_is() {
    equals "$(guarded reader -- sh -c 'cat /srv/secret >/dev/null && echo readable || echo denied')" "$1"
}

# metric_is SERIES VALUE
metric_is() {
    local metrics
    metrics=$(curl -fsS http://127.0.0.1:9477/metrics)
    equals "$(awk -v name="agent_guard_$1" '$1 == name { print $2 }' <<<"$metrics")" "$2"
}

property() {
    systemctl show --value --property "$2" "$1"
}

# Starts the agent `prober`. It tries the secret 20 times a second and notes each outcome.
start_prober() {
    rm -f /srv/work/{denied,leaked,stop}
    # shellcheck disable=SC2016 # The agent's shell expands these.
    guarded prober -- bash -c '
        exec 3<> <(:)
        until [[ -e stop ]]; do
            if read -r _ </srv/secret; then echo >>leaked; else echo >>denied; fi
            read -rt 0.05 -u 3
        done; rm stop' &>/dev/null </dev/null &
    prober_is_still_denied
}

stop_prober() {
    touch /srv/work/stop
    eventually test ! -e /srv/work/stop
}

prober_is_still_denied() {
    rm -f /srv/work/denied
    eventually test -e /srv/work/denied -o -e /srv/work/leaked
    test ! -e /srv/work/leaked
}

agent_is_listed() {
    agent-guard status --json | jq -e --arg id "$1" 'any(.agents[]; .id == $id)' >/dev/null
}
