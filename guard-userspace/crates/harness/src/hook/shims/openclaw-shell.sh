#!/bin/sh
# Written by `agent-guard hook --install`. The plugin makes this the gateway's SHELL.

export SHELL="${AGENT_GUARD_SHELL:-/bin/${0##*/}}"
[ -n "${AGENT_GUARD_SESSION-}" ] || exec "$SHELL" "$@"
exec "${0%/*}/hook" "$SHELL" "$@"
