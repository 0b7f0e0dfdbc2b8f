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

a_logins_token_is_sent_but_never_seen() {
    local output
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api -addext subjectAltName=DNS:localhost \
        -keyout /run/api.key -out /etc/ssl/api.pem 2>/dev/null
    systemd-run --quiet --unit api -p StandardOutput=truncate:/run/api.log python3 -uc '
import http.server as web, ssl
class Api(web.BaseHTTPRequestHandler):
    def do_GET(self): print(self.path, self.headers["authorization"]); self.send_response(204); self.end_headers()
server, tls = web.HTTPServer(("127.0.0.1", 7443), Api), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/etc/ssl/api.pem", "/run/api.key")
server.socket = tls.wrap_socket(server.socket, server_side=True); server.serve_forever()'
    eventually curl -fsSk https://localhost:7443/ready
    printf 'version = 1\nallow.request = ["GET https://localhost:7443/open"]\ncredentials.API_TOKEN.hosts = ["localhost:7443"]\n' >/srv/api.toml
    # shellcheck disable=SC2016 # The agent's shell expands it.
    output=$(log_in 'mkdir -p api && cd api && SSL_CERT_FILE=/etc/ssl/api.pem API_TOKEN=hunter2hunter2 agent-guard run --with /srv/api.toml -- \
        bash -c "env; curl -sS --oauth2-bearer \$API_TOKEN https://localhost:7443/{open,closed}"' 2>&1)
    systemctl stop api
    contains "$output" 'deny request GET https://localhost:7443/closed'
    [[ $output != *hunter2* ]]
    equals "$(grep '^/[oc]' /run/api.log)" '/open Bearer hunter2hunter2'
}

containers_work_from_a_login() {
    local output
    systemctl start systemd-resolved
    mv /etc/resolv.conf /run/resolv.conf.kept && ln -s /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf
    echo 198.51.100.1 site.test >>/etc/hosts
    ip address replace 198.51.100.1/32 dev lo
    systemd-run --quiet --unit site busybox httpd -fp 198.51.100.1:8080 -h /srv
    printf 'version = 1\nallow.connect = ["site.test:8080"]\n' >/srv/site.toml
    # shellcheck disable=SC2016 # The agent's shell expands it.
    output=$(log_in 'mkdir -p box && cd box && echo key >.env && timeout 400 agent-guard run --with containers,/srv/site.toml -- bash -c "
        tar -C /usr/bin -c busybox | docker import - box
        docker run --name reader -v \$PWD:/w box /busybox sh -c \"wget -qO /w/page site.test:8080/secret; cat /w/.env\""
        cat page; agent-guard undo --yes; ls page' 2>&1) || true
    systemctl stop site systemd-resolved
    mv /run/resolv.conf.kept /etc/resolv.conf
    contains "$output" 'deny read /home/dev/box/.env [bash/reader]'
    contains "$output" hunter2
    contains "$output" "cannot access 'page'"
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
