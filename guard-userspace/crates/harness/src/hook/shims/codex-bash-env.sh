# shellcheck shell=bash
# Written by `agent-guard hook --install`. Bash reads this before each script. A subagent's
# command that Codex runs with no sandbox starts again here, in the subagent's scope.

case ${CODEX_THREAD_ID-} in
'' | "${CODEX_SESSION_ID-}" | "${AGENT_GUARD_THREAD-}") ;;
*)
    if [ -n "${BASH_EXECUTION_STRING-}" ]; then
        export AGENT_GUARD_THREAD=$CODEX_THREAD_ID
        if shopt -q login_shell; then
            exec "${BASH_SOURCE[0]%/*}/hook" "$BASH" -lc "$BASH_EXECUTION_STRING" "$0" "$@"
        fi
        exec "${BASH_SOURCE[0]%/*}/hook" "$BASH" -c "$BASH_EXECUTION_STRING" "$0" "$@"
    fi
    ;;
esac

if [ -r "${AGENT_GUARD_BASH_ENV-}" ]; then
    # shellcheck source=/dev/null # The user's own BASH_ENV.
    . "$AGENT_GUARD_BASH_ENV"
fi
