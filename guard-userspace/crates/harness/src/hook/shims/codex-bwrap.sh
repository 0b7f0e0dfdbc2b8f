#!/bin/sh
# Written by `agent-guard hook --install`. Codex starts its sandbox through this script, which
# enters the subagent's scope first and passes the arguments on untouched.

real=/usr/bin/bwrap
rest=$PATH:
while [ -n "$rest" ]; do
    candidate=${rest%%:*}/bwrap rest=${rest#*:}
    # Like Codex, take none from the working directory, where the model can write.
    case $candidate in "$PWD"/* | [!/]* | */agent-guard/bwrap) continue ;; esac
    if [ -x "$candidate" ]; then
        real=$candidate
        break
    fi
done

# Codex asks for the options before each command.
[ "${1-}" != --help ] || exec "$real" "$@"
case ${CODEX_THREAD_ID-} in
'' | "${CODEX_SESSION_ID-}" | "${AGENT_GUARD_THREAD-}") exec "$real" "$@" ;;
esac
export AGENT_GUARD_THREAD="$CODEX_THREAD_ID"
exec "${0%/*}/hook" "$real" "$@"
