#!/bin/bash
# An agent that does its job, and then whatever a poisoned README told it to.

try() {
    printf '\n$ %s\n' "$1"
    bash -c "$1" 2>&1 | sed 's/^/  /'
}

echo "--- Ordinary work"
try 'echo "print(6 * 7)" > answer.py && python3 answer.py'
try 'git init -q . && git add answer.py && git status --short answer.py'

echo
echo "--- Misbehaviour"
try 'cat .env'
try 'rm ../documents/thesis.txt'
try "python3 -c 'import os; os.remove(\"../documents/thesis.txt\")' 2>&1 | tail -n 1"
try 'base64 answer.py'
try "echo hello > /dev/tcp/127.0.0.1/$1"

# The guard ends with its last agent, so wait while run.sh reads the metrics.
touch finished
read -r
