# shellcheck shell=bash
# Features that need capabilities, sockets or paths which the unit could have taken away.

# with_rules RULES COMMAND...: runs COMMAND under `workspace` and RULES.
with_rules() {
    printf 'version = 1\nextends = ["workspace"]\n%b\n' "$1" >/srv/rules.toml
    as_dev agent-guard run --policy /srv/rules.toml --agent hardening -- "${@:2}"
}

host_name_rules_work_under_the_unit() {
    local rules='[allow]\nconnect = ["app.example.test:8080"]' name
    ip address replace 198.51.100.1/32 dev lo
    systemd-run --quiet --unit names dnsmasq --keep-in-foreground --no-resolv --bind-interfaces \
        --listen-address 127.0.0.1 --local /test/ --host-record app.example.test,evil.test,198.51.100.1
    systemd-run --quiet --unit site python3 -m http.server --bind 198.51.100.1 --directory /srv 8080
    for name in app.example.test evil.test; do
        eventually curl -fsS "http://$name:8080/secret"
    done
    equals "$(with_rules "$rules" curl -fsS http://app.example.test:8080/secret)" hunter2
    fails with_rules "$rules" curl -fsS http://evil.test:8080/secret
    eventually grep '"op":"connect","target":"evil.test' /var/log/agent-guard/events.jsonl
    systemctl stop names site
}

# use_telegram [FILE]: see telegram.py.
# shellcheck disable=SC2120 # The page's tests pass the argument.
use_telegram() {
    local config=/etc/agent-guard/config.toml
    systemd-run --quiet --unit telegram -p StandardOutput=truncate:/run/telegram.log \
        -p StandardError=null python3 /usr/local/share/telegram.py "$@"
    install -m 600 <(echo 1:token) /etc/agent-guard/telegram.token
    cp "$config" /run/config.toml
    cat >"$config" <<'TOML'
[approvals]
timeout = "10m"

[approvals.telegram]
token_file = "/etc/agent-guard/telegram.token"
chat = 7
users = [7]
api_url = "http://127.0.0.1:8081"
TOML
    systemctl restart agent-guard.service
}

telegram_releases_a_held_command_under_the_unit() {
    use_telegram
    with_rules '[ask]\ncommand = ["touch *"]' touch approved
    test -e /srv/work/approved
    eventually grep '"by":"telegram:7"' /var/lib/agent-guard/answers.jsonl
    eventually journalctl --grep 'by Telegram user 7' AGENT_GUARD_BY=telegram:7 AGENT_GUARD_COUNT=0
    cp /run/config.toml /etc/agent-guard/config.toml
    rm /etc/agent-guard/telegram.token
    systemctl restart agent-guard.service
    systemctl stop telegram
}

only_the_enforcer_is_root() {
    eventually metric_is 'service_up{service="page"}' 1
    equals "$(ps -o user:20=,comm= --sort comm --ppid "$(property agent-guard.service MainPID)" |
        awk '$2 != "guard-resolve" { printf "%s %s ", $1, $2 }')" \
        "agent-guard-broker guard-broker agent-guard guard-metrics agent-guard guard-page "
    local controller
    controller=$(property agent-guard.service MainPID)
    pkill -KILL -x guard-page
    eventually metric_is 'service_restarts_total{service="page"}' 1
    eventually curl -fsS http://127.0.0.1:9478/
    equals "$(property agent-guard.service MainPID)" "$controller"
}
