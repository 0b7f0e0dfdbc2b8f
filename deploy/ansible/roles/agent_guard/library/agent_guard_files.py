#!/usr/bin/python
"""Check, install and activate agent-guard's files as one step.

One module instead of a block of tasks, so that a connection lost between two tasks can't leave
unchecked or refused files in place.
"""

from __future__ import annotations

import difflib
import json
import os
import shutil
import tempfile
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: agent_guard_files
short_description: Replace agent-guard's settings and policies, or change nothing
description:
  - Checks the policies in a scratch directory, installs them and has the daemon load them.
  - If the daemon refuses them, the old files come back and the task fails.
author: The agent-guard developers
options:
  config: {type: str, required: true, description: The text of config.toml.}
  policies: {type: dict, required: true, description: The text of each policy by file name.}
  ceiling: {type: str, description: The text of ceiling.toml.}
  rollback: {type: bool, default: false, description: Install what the last change replaced.}
  activate: {type: bool, default: true, description: Whether the daemon can run yet.}
"""

EXAMPLES = """
- name: Install one policy
  agent_guard_files:
    config: ""
    policies:
      team.toml: "{{ lookup('ansible.builtin.file', 'team.toml') }}"
"""

ETC = Path("/etc/agent-guard")
PREVIOUS = ETC / "previous.json"
CONFIG = "config.toml"
CEILING = "ceiling.toml"
SERVICE = "agent-guard.service"

# Text by path, relative to ETC.
Files = dict[str, str]


class RefusedError(Exception):
    """The files can't be put in force."""


def run(module: AnsibleModule, *argv: str, cwd: str | None = None) -> None:
    status, stdout, stderr = module.run_command(list(argv), cwd=cwd)
    if status != 0:
        raise RefusedError(f"`{' '.join(argv)}` failed:\n{stdout}{stderr}")


def read(root: Path) -> Files:
    paths = [root / CONFIG, root / CEILING, *root.glob("policies/*.toml")]
    return {str(p.relative_to(root)): p.read_bytes().decode() for p in paths if p.is_file()}


def replace(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o755, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(text.encode())
        file.flush()
        os.fchmod(file.fileno(), 0o644)
        os.fsync(file.fileno())
    os.replace(file.name, path)


def write(root: Path, files: Files) -> None:
    old = read(root)
    for name, text in files.items():
        if old.get(name) != text:
            replace(root / name, text)
    for name in old.keys() - files.keys():
        (root / name).unlink()


def check(module: AnsibleModule, files: Files) -> None:
    policies = sorted(f"./{name}" for name in files if name != CONFIG)
    if not policies:
        return
    with tempfile.TemporaryDirectory() as scratch:
        # A policy may extend files in directories that this module doesn't manage.
        if (ETC / "policies").is_dir():
            shutil.copytree(ETC / "policies", Path(scratch, "policies"))
        write(Path(scratch), files)
        run(module, "agent-guard", "check", *policies, cwd=scratch)


def is_running(module: AnsibleModule) -> bool:
    return bool(module.run_command(["systemctl", "is-active", "--quiet", SERVICE])[0] == 0)


def load(module: AnsibleModule, *, restart: bool) -> None:
    if restart:
        module.run_command(["systemctl", "reset-failed", SERVICE, "agent-guard.socket"])
        try:
            run(module, "systemctl", "restart", SERVICE)
        except RefusedError as error:
            journal = module.run_command(["journalctl", "-u", SERVICE, "-n", "20", "-o", "cat"])
            raise RefusedError(f"{error}{journal[1]}") from error
    # After a restart too: a starting daemon keeps the tables of running agents as they are.
    run(module, "agent-guard", "reload")


def install(module: AnsibleModule, old: Files, new: Files, *, start: bool) -> None:
    write(ETC, new)
    if module.params["activate"]:
        restart = start or old.get(CONFIG) != new.get(CONFIG)
        try:
            load(module, restart=restart)
        except RefusedError as error:
            write(ETC, old)
            try:
                load(module, restart=restart)
            except RefusedError as again:
                raise RefusedError(f"{error}\nThe old files are back, but {again}") from error
            raise RefusedError(f"{error}\nThe old files are back in force.") from error
    # A rollback keeps the record, so that repeating it doesn't bring the bad files back.
    if old != new and not module.params["rollback"]:
        replace(PREVIOUS, json.dumps({"version": 1, "files": old}))


def wanted(module: AnsibleModule) -> Files:
    params = module.params
    if params["rollback"]:
        if not PREVIOUS.exists():
            raise RefusedError("There is nothing to roll back to.")
        return dict(json.loads(PREVIOUS.read_bytes())["files"])
    files = {CONFIG: params["config"]}
    if params["ceiling"] is not None:
        files[CEILING] = params["ceiling"]
    for name, text in params["policies"].items():
        if "/" in name or not name.endswith(".toml"):
            raise RefusedError(f"A policy file must be called NAME.toml, not {name!r}.")
        files[f"policies/{name}"] = text
    return files


def diff(old: Files, new: Files) -> str:
    lines: list[str] = []
    for name in sorted(old.keys() | new.keys()):
        before, after = (files.get(name, "").splitlines() for files in (old, new))
        lines += difflib.unified_diff(before, after, name, name, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "config": {"type": "str", "required": True},
            "policies": {"type": "dict", "required": True},
            "ceiling": {"type": "str"},
            "rollback": {"type": "bool", "default": False},
            "activate": {"type": "bool", "default": True},
        },
        supports_check_mode=True,
    )
    os.umask(0o022)
    try:
        old, new = read(ETC), wanted(module)
        start = module.params["activate"] and not is_running(module)
        changed = start or old != new
        if changed:
            check(module, new)
            if not module.check_mode:
                install(module, old, new, start=start)
    except (RefusedError, OSError, ValueError) as error:
        module.fail_json(msg=str(error))
    module.exit_json(changed=changed, diff={"prepared": diff(old, new)})


if __name__ == "__main__":
    main()
