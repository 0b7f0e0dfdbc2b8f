# shellcheck shell=bash
# The drop-in, on gateway.service. Each command of that service notes whether it got the secret.

gateway_noted() {
    equals "$(xargs </srv/work/gateway.log)" "$1"
}

gateway_started_guarded() {
    eventually grep -q main /srv/work/gateway.log
    gateway_noted "pre:denied main:denied"
    rm /srv/work/gateway.log
}

the_drop_in_guards_every_start() {
    cat >/usr/local/gateway <<'SCRIPT'
#!/bin/sh
if read -r _ </srv/secret; then echo "$1:read"; else echo "$1:denied"; fi >>/srv/work/gateway.log
[ "$1" = pre ] || exec sleep infinity
SCRIPT
    chmod +x /usr/local/gateway
    cat >/etc/systemd/system/gateway.service <<'UNIT'
[Service]
User=dev
WorkingDirectory=/srv/work
EnvironmentFile=-/srv/work/gateway.env
PrivateTmp=yes
ExecStartPre=/usr/local/gateway pre
ExecStart=/usr/local/gateway main
Restart=on-abort

[Install]
WantedBy=multi-user.target
UNIT
    systemctl enable --now gateway
    eventually gateway_noted "pre:read main:read"
    rm /srv/work/gateway.log

    printf 'version = 1\nextends = ["./fleet.toml"]\n' >/etc/agent-guard/policies/gateway.toml
    install -D -m 644 -t /etc/systemd/system/gateway.service.d /usr/share/agent-guard/agent-guard.conf
    systemctl daemon-reload
    systemctl restart gateway
    gateway_started_guarded
    equals "$(agent-guard status --json |
        jq -r '.agents[] | select(.id == "gateway") | "\(.user) \(.workspace)"')" "dev /srv/work"

    systemctl restart gateway
    gateway_started_guarded
    kill -KILL "$(property gateway MainPID)"
    gateway_started_guarded
}

the_services_environment_cannot_skip_the_drop_in() {
    # With this set, a dynamically linked program lists its libraries and exits with 0.
    echo LD_TRACE_LOADED_OBJECTS=1 >/srv/work/gateway.env
    systemctl restart gateway
    gateway_started_guarded
    rm /srv/work/gateway.env
}

a_service_that_cannot_be_guarded_does_not_start() {
    systemctl stop gateway
    mv /etc/agent-guard/policies/gateway.toml /run/
    fails systemctl start gateway
    mv /run/gateway.toml /etc/agent-guard/policies/

    systemctl mask --runtime --now agent-guard.{socket,service}
    fails systemctl start gateway
    equals "$(property gateway ActiveState)" failed
    test ! -e /srv/work/gateway.log
    systemctl unmask --runtime agent-guard.{socket,service}
}

the_drop_in_guards_after_a_reboot() {
    gateway_started_guarded
    agent_is_listed gateway
}

# Its program is the shell, so what it notes comes from the service's very first process.
a_service_with_credentials_starts_guarded() {
    printf 'version = 1\nextends = ["./fleet.toml"]\n' >/etc/agent-guard/policies/vault.toml
    install -D -m 644 -t /etc/systemd/system/vault.service.d /usr/share/agent-guard/agent-guard.conf
    install -m 600 <(echo sesame) /run/vault-token
    cat >/etc/systemd/system/vault.service <<'UNIT'
[Service]
Type=oneshot
User=dev
WorkingDirectory=/srv/work
LoadCredential=token:/run/vault-token
PrivateTmp=yes
PrivatePIDs=yes
ExecStart=/bin/sh -ec 'read token <%d/token; : >/tmp/file; read secret </srv/secret || :; echo $$token $$secret $$$$ >vault.log'
UNIT
    systemctl daemon-reload
    local version start
    version=$(systemctl --version | awk 'NR == 1 { print $2 }')
    for start in 1 2 3; do
        rm -f /srv/work/vault.log
        systemctl start vault || { journalctl --no-pager -n 20 -u vault && echo "start $start" && false; }
        equals "$(sed 's/ [0-9]*$//' /srv/work/vault.log)" sesame
        # PrivatePIDs= came with systemd 257.
        ((version < 257)) || equals "$(cat /srv/work/vault.log)" "sesame 1"
    done
}

only_the_real_service_manager_is_exempt() {
    cp /usr/bin/bash /srv/systemd
    rm -f /srv/work/{attached,impostor.log}
    # Its child runs no other program, and so would stay exempt.
    systemd-run --quiet --unit impostor --uid dev --working-directory /srv/work /srv/systemd -c '(
        touch forked; until [[ -e attached ]]; do sleep 0.2; done
        if read -r _ </srv/secret; then echo read; else echo denied; fi >impostor.log); :'
    eventually test -e /srv/work/forked
    agent-guard attach --unit impostor --policy fleet --agent impostor
    touch /srv/work/attached
    eventually test -s /srv/work/impostor.log
    equals "$(cat /srv/work/impostor.log)" denied
}
