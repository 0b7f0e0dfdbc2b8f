# shellcheck shell=bash
# Agents that people start from a login or a unit, which stay under systemd's control.

allow_logins() {
    ssh-keygen -qt ed25519 -N '' -f /run/login-key
    install -D -m 600 -o dev /run/login-key.pub /home/dev/.ssh/authorized_keys
    chown dev /home/dev/.ssh
    systemctl start ssh
}

LOGIN=(ssh -ni /run/login-key -o BatchMode=yes -o StrictHostKeyChecking=no -o LogLevel=ERROR
    -o KexAlgorithms=curve25519-sha256 dev@127.0.0.1)

log_in() {
    "${LOGIN[@]}" "$@"
}

a_login_is_guarded() {
    local output
    output=$(log_in 'mkdir -p app && cd app && echo key >.env && touch ~/thesis &&
        agent-guard run -- bash -c "git init -q sub && echo works; cat .env; rm ~/thesis; cat /proc/self/cgroup"' 2>&1)
    contains "$output" works
    contains "$output" 'deny read /home/dev/app/.env'
    contains "$output" 'deny delete /home/dev/thesis'
    contains "$output" '0::/user.slice/user-1000.slice/session-'
    test -e /home/dev/thesis
}

a_shim_inside_a_logins_agent_starts_no_second_guard() {
    contains "$(log_in 'cd app && agent-guard run -- agent-guard shims exec -- echo nested' 2>&1)" nested
}

the_limits_of_a_unit_hold() {
    local unit=(systemd-run --quiet --wait --pipe --collect --uid dev --working-directory /srv/work
        -p TasksMax=40 -p MemoryMax=150M -p MemorySwapMax=0 -p OOMPolicy=continue)
    local python=(agent-guard run --policy fleet -- python3 -c)
    local forks='
import os, signal
children = []
try:
    while len(children) < 80:
        children.append(os.fork() or signal.pause())
except BlockingIOError:
    print("stopped", len(children) < 40)
for child in children:
    os.kill(child, 9)'
    equals "$("${unit[@]}" "${python[@]}" "$forks")" "stopped True"
    equals "$("${unit[@]}" "${python[@]}" 'print(len(b"x" * (20 << 20)))')" $((20 << 20))
    fails "${unit[@]}" "${python[@]}" 'b"x" * (300 << 20)'
}

is_gone() {
    fails agent_is_listed "$1" && fails pgrep -fx "sleep $2" &&
        equals "$(find /sys/fs/cgroup -name "agent-guard-$1.*")" ""
}

stopping_a_unit_ends_its_agents() {
    systemd-run --quiet --unit job --uid dev --working-directory /srv/work -p RemainAfterExit=yes \
        agent-guard run --policy fleet --agent job -- setsid -f sleep 1001
    eventually pgrep -fx 'sleep 1001'
    agent_is_listed job
    systemctl stop job
    fails pgrep -fx 'sleep 1001'
    eventually is_gone job 1001
}

ending_a_login_ends_its_agents() {
    local run='agent-guard run --policy fleet --workspace /srv/work'
    # The login stays open: systemd 252 ends nothing of one that closed a while ago, guarded or not.
    log_in "$run --agent session -- setsid -f sleep 1002 &>/dev/null
        systemd-run --quiet --user --unit tab $run --agent tab -- agent-guard run --subagent one -- sleep 1003
        sleep infinity" &>/dev/null &
    eventually pgrep -fx 'sleep 1003'
    agent_is_listed session
    # The user's own manager must be able to remove the agent's cgroups with its unit.
    log_in systemctl --user stop tab
    eventually is_gone tab 1003
    equals "$(find /sys/fs/cgroup -name tab.service)" ""
    loginctl terminate-user dev
    eventually is_gone session 1002
}
