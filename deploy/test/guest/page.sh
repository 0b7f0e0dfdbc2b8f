# shellcheck shell=bash
# The guest's side of the browser tests in xtask/src/test/page.

prepare_page() {
    install_without_ansible >/dev/null
    as_dev bash -e <<'SCRIPT'
mkdir -p ~/app ~/notes ~/photos ~/.ssh
cd ~/app
echo TOKEN=hunter2 >.env
touch ~/notes/{plan,{1..40}}.md ~/photos/{{1..300}.jpg,2025.tar} ~/.ssh/id_ed25519
cat >.agent-guard.toml <<'TOML'
version = 1
subagents.explore = "read-only"

[ask]
command = ["git push *", "touch *", "sh deploy.sh"]
read = ["~/notes/**"]
TOML
agent-guard trust
SCRIPT
}

# page_agent ID SCRIPT. The script can start a subagent with `sub ID COMMAND...`.
page_agent() {
    # shellcheck disable=SC2016 # The agent's shell expands these.
    local sub='sub() { agent-guard run --subagent "$1" --type "${TYPE:-general}" -- "${@:2}"; }'
    as_dev env -C /home/dev/app setsid -f agent-guard run --checkpoint --agent "$1" -- bash -c "$sub; $2" &>/dev/null </dev/null
}

kill_all_agents() {
    agent-guard status --json | jq -r '.agents[].id' | xargs -rn1 agent-guard kill
}

clear_page() {
    pkill -CONT -x agent-guard || true
    # One may end by itself meanwhile.
    eventually kill_all_agents
    agent-guard approvals list --json |
        jq -r '(.pending[] | "deny \(.id)"), (.approved[] | "revoke \(.id)")' |
        xargs -rL1 agent-guard approvals || true
    rm -f /home/dev/app/{go,done,made*}
    : >/var/lib/agent-guard/answers.jsonl
} >/dev/null

a_hold_is_back_before_logins_and_explained_in_one() {
    contains "$(property agent-guard Before)" systemd-user-sessions.service
    local screen
    screen=$(as_dev script -qc 'cat ~/app/.zed/{a,b}; sleep 5' /dev/null)
    contains "$screen" "<img"
    contains "$screen" "To settle it: agent-guard review /home/dev/app/.zed/b"
    contains "$(as_dev env -C /home/dev/app agent-guard run -- true 2>&1)" "of an earlier run"
    test ! -e /home/dev/app/.zed/b
}
