# shellcheck shell=bash
# Shims, which the Ansible role has installed, and the metric for agents without one.

shims_guard_a_typed_agent_but_not_the_shell() {
    # ~/.profile puts this directory in front of the shims.
    as_dev mkdir -p /home/dev/.local/bin
    cat >/home/dev/.local/bin/claude <<'SCRIPT'
#!/bin/sh
cat /srv/secret 2>/dev/null || echo "$AGENT_GUARD_AGENT is denied, with [$*]"
[ "$1" = nested ] || PATH=/usr/local/lib/agent-guard/shims:$PATH claude nested
exit 7
SCRIPT
    chmod +x /home/dev/.local/bin/claude
    local output
    output=$(as_dev bash --login -ic 'claude "a  b"; echo "status $?"; cat /srv/secret' 2>/dev/null)
    equals "$output" "claude is denied, with [a  b]
claude is denied, with [nested]
status 7
hunter2"
}

a_required_agent_starts_only_by_its_shim() {
    cp /usr/bin/printenv /usr/bin/claude
    fails as_dev /usr/bin/claude
    equals "$(as_dev bash --login -ic 'claude AGENT_GUARD_AGENT' 2>/dev/null)" claude
    rm /usr/bin/claude
}

only_unguarded_agents_are_counted() {
    cp /usr/bin/sleep /srv/work/claude
    guarded counted -- ./claude infinity &>/dev/null &
    eventually pgrep -x claude
    metric_is 'unguarded_agents{program="claude"}' 0
    systemd-run --quiet --unit bare-claude --service-type exec /srv/work/claude infinity
    eventually metric_is 'unguarded_agents{program="claude"}' 1
    systemctl stop bare-claude
    eventually metric_is 'unguarded_agents{program="claude"}' 0
    agent-guard kill counted
}
