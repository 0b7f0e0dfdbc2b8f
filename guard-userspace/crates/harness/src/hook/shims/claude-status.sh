#!/bin/sh
# Written by `agent-guard hook --install`. Claude Code's status line.

# shellcheck disable=SC2034 # Every shim gets all three.
guard='' harness='' directory=''

[ ! -x "$guard" ] || exec "$guard" status --line
