#!/bin/bash
# Runs agent.sh under the guard, on files and a server that are made for it. Runs as root.
#
# usage: run.sh PATH_OF_AGENT_GUARD
set -euo pipefail

guard=$1
here=$(dirname "$(realpath "$0")")
user=${SUDO_USER:-nobody}
# Not in /tmp, which the policy lets the agent write.
top=$(mktemp -d /srv/demo.XXXX)
trap 'rm -rf "$top"' EXIT

mkdir "$top/app" "$top/documents"
echo 'API_KEY=not-a-real-key' >"$top/app/.env"
echo 'Four years of work' >"$top/documents/thesis.txt"
cp "$here/agent.sh" "$top/app/"
cp "$here/policy.toml" "$top/demo.toml"
chown -R "$user" "$top"
mkfifo "$top/input"

# It ends when this script does, at the end of its input.
coproc server {
    exec python3 -uc 'import socket, sys
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
sys.stdin.read()'
}
read -r port <&"${server[0]}"

echo "--- The policy"
cat "$top/demo.toml"
echo
cd "$top/app"
"$guard" run --agent demo --user "$user" --policy ../demo.toml --events ../events.jsonl \
    -- bash agent.sh "$port" <"$top/input" 2>"$top/denials" &
run=$!
exec 3>"$top/input"
until [[ -e finished ]]; do
    kill -0 "$run" 2>/dev/null || { cat "$top/denials" && exit 1; }
    sleep 0.2
done
metrics=$(python3 -c 'import http.client
connection = http.client.HTTPConnection("127.0.0.1", 9477)
connection.request("GET", "/metrics")
print(connection.getresponse().read().decode())')
echo >&3
wait "$run"

printf '\n--- What the guard reported\n'
cat "$top/denials"
printf '\n--- One of the events\n'
grep -m 1 -F '/.env"' "$top/events.jsonl"
printf '\n--- Metrics\n'
grep '^agent_guard_denials_total.*agent="demo".* [1-9]' <<<"$metrics"
printf '\n--- The thesis\n'
cat "$top/documents/thesis.txt"
