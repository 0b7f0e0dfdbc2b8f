# shellcheck shell=bash
# Prometheus with the shipped configuration, and activity whose numbers xtask knows.

start_prometheus() {
    printf '192.0.2.1 dev-1.test\n192.0.2.2 dev-2.test\n127.0.0.1 off.test\n' >>/etc/hosts
    cp -r /usr/local/share/prometheus /run/
    echo '- targets: [dev-1.test:9477, dev-2.test:9477, off.test:9]' >/run/prometheus/targets.yml
    systemd-run --quiet --unit scraper --working-directory /run/prometheus \
        prometheus --config.file prometheus.yml --web.listen-address 127.0.0.1:9090
}

# produce_denials N: the agent `builder` is denied N reads and asks once, its subagent is denied 2
# writes, 1 write is recorded, and the audited agent `trial` would be denied 1 read.
produce_denials() {
    # shellcheck disable=SC2016 # The agent's shell expands these.
    guarded builder -- bash -c '
        for ((i = 0; i < $0; i++)); do : </srv/secret; done
        : </srv/asked
        agent-guard run --subagent review -- bash -c ": >>/srv/frozen; : >>/srv/frozen"
        : >produced; exec sleep infinity' "$1" &>/dev/null </dev/null &
    eventually test -e /srv/work/produced
    guarded trial --audit -- cat /srv/secret
}

start_an_unguarded_agent() {
    cp /usr/bin/sleep /srv/work/codex
    systemd-run --quiet --unit bare-codex --service-type exec /srv/work/codex infinity
}

was_scraped() {
    contains "$(curl -fsS 'http://127.0.0.1:9090/api/v1/query?query=agent_guard_enforcing')" dev-1
}

fail_a_reload() {
    # increase() needs a sample from before.
    eventually was_scraped
    cp /etc/agent-guard/policies/fleet.toml /run/fleet.toml
    echo 'not a policy' >/etc/agent-guard/policies/fleet.toml
    fails agent-guard reload
    cp /run/fleet.toml /etc/agent-guard/policies/
}

stop_monitoring() {
    systemctl stop scraper bare-codex 2>/dev/null || true
    agent-guard kill builder
}
