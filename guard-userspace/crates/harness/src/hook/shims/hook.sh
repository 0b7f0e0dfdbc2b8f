#!/bin/sh
# Written by `agent-guard hook --install`. Answers a hook event or, given a command, runs it as
# its subagent.

guard='' harness='' directory=''

if [ -x "$guard" ]; then
    exec "$guard" hook "$harness" --dir "$directory" -- "$@"
fi
# agent-guard has been removed, and commands must still run.
exec "$@"
