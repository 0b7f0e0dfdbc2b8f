#!/bin/sh
# Written by `agent-guard hook --install`. Claude Code passes each command, hook and MCP server
# to this script as one argument, after its own permission check.

script=$1
if [ -n "${AGENT_GUARD_SHELL_PREFIX-}" ]; then
    # The prefix that was set before. As in Claude Code, options start at its last " -".
    program=${AGENT_GUARD_SHELL_PREFIX% -*}
    # shellcheck disable=SC2086 # The options are separate words.
    set -- "$program" ${AGENT_GUARD_SHELL_PREFIX#"$program"} "$script"
else
    # The Bash tool's script is for the user's shell, and ends by recording its directory.
    case ${SHELL-}:$script in
    */bash:*'pwd -P >|'* | */zsh:*'pwd -P >|'*) set -- "$SHELL" -c "$script" ;;
    *) set -- "$(command -v bash || echo /bin/sh)" -c "$script" ;;
    esac
fi

case $script in
*'# agent-guard-subagent '*) exec "${0%/*}/hook" "$@" ;;
esac
exec "$@"
