# shellcheck shell=bash
# The package.

install_without_ansible() {
    dpkg --install /usr/local/share/package.deb
    install -m 644 /usr/local/share/fleet.toml /etc/agent-guard/policies/
}

installing_starts_the_service() {
    equals "$(systemctl is-active agent-guard.{service,socket} | xargs)" "active active"
    equals "$(systemctl is-enabled agent-guard.{service,socket} | xargs)" "enabled enabled"
    metric_is enforcing 1
    equals "$(systemd-analyze verify --man=no agent-guard.{service,socket} 2>&1)" ""
    contains "$(zcat /usr/share/man/man1/agent-guard-run.1.gz)" ".SH SYNOPSIS"
    contains "$(bash -c '. /usr/share/bash-completion/completions/agent-guard; complete')" agent-guard
}

upgrading_never_unloads() {
    start_prober
    local before
    before=$(property agent-guard MainPID)
    dpkg --install /usr/local/share/upgrade.deb
    fails equals "$(property agent-guard MainPID)" "$before" 2>/dev/null
    metric_is enforcing 1
    agent_is_listed prober
    prober_is_still_denied
    stop_prober
}

removing_names_live_agents_and_cleans_up() {
    start_prober
    agent-guard shims install
    local output
    output=$(dpkg --remove agent-guard 2>&1)
    contains "$output" prober
    contains "$output" UNGUARDED
    eventually test -e /srv/work/leaked
    stop_prober
    equals "$(bpftool --json prog | jq '[.[] | select(.type == "lsm" and .name != "restrict_filesy"
        and .name != "restrict_filesystems")] | length')" 0

    eventually grep -qx 'populated 0' /sys/fs/cgroup/agent-guard/cgroup.events
    dpkg --purge agent-guard
    equals "$(find /{etc,run,usr,var} /sys/fs/{bpf,cgroup} /usr/local/lib -xdev -maxdepth 4 \
        -name 'agent-guard*' -not -path '/etc/systemd/system/*.d/*' -not -path '/var/cache/*')" \
        /etc/agent-guard
    test -e /etc/agent-guard/policies/fleet.toml
}
