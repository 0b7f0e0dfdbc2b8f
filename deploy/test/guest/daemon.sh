# shellcheck shell=bash
# agent-guard.service.

the_unit_is_hardened() {
    # The threshold is the score that docs/operations.md quotes, times ten.
    systemd-analyze security --no-pager --threshold=46 agent-guard.service | tail -n 1
    equals "$(agent-guard doctor --json | jq -r .status)" ok
}

journal_fields() {
    journalctl --output json AGENT_GUARD_AGENT=journal AGENT_GUARD_PROCESS=child | jq -r '[.AGENT_GUARD_SUBAGENT,
        .AGENT_GUARD_VERDICT, .AGENT_GUARD_OP, .AGENT_GUARD_TARGET, .AGENT_GUARD_POLICY,
        .AGENT_GUARD_RULE] | join(" ")' | grep .
}

denials_reach_the_journal_as_fields() {
    fails guarded journal -- agent-guard run --subagent helper -- cat /srv/secret
    eventually journal_fields
    contains "$(journal_fields)" "helper deny read /srv/secret fleet "
    equals "$(stat -c '%G %a' /var/log/agent-guard/events.jsonl)" "adm 640"
}

reloading_a_bad_policy_fails_and_keeps_the_old_one() {
    start_prober
    cp /etc/agent-guard/policies/fleet.toml /run/fleet.toml
    echo 'not a policy' >/etc/agent-guard/policies/fleet.toml
    fails systemctl reload agent-guard
    prober_is_still_denied
    cp /run/fleet.toml /etc/agent-guard/policies/
    systemctl reload agent-guard
    stop_prober
}

stopping_neither_kills_nor_frees_an_agent() {
    start_prober
    systemctl stop agent-guard.service
    prober_is_still_denied
    # The socket starts the daemon again.
    agent_is_listed prober
    systemctl restart agent-guard.service
    agent_is_listed prober
    prober_is_still_denied
    stop_prober
}

has_restarted_since() {
    (($(property agent-guard NRestarts) > $1))
}

the_watchdog_replaces_a_hung_daemon() {
    start_prober
    local restarts
    restarts=$(property agent-guard NRestarts)
    kill -STOP "$(property agent-guard MainPID)"
    eventually has_restarted_since "$restarts"
    agent_is_listed prober
    prober_is_still_denied
    stop_prober
}

reloading_repairs_an_unmounted_bpffs() {
    start_prober
    umount /sys/fs/bpf
    eventually metric_is enforcing 0
    systemctl reload agent-guard
    metric_is enforcing 1
    # The new pins must be the host's, and so outlive the unit.
    systemctl stop agent-guard.service
    rm -f /srv/work/leaked
    prober_is_still_denied
    systemctl start agent-guard.service
    stop_prober
}
