"""Types the commands of a page's `console` blocks into a login, and compares what they print.

usage: manual.py PAGE LOGIN...

LOGIN is a command that runs its last argument on a terminal. In the page, `…` stands for any text,
and for any lines if it is alone on one. Ids and times may differ.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
STEP = re.compile(r"^\$ (.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", re.MULTILINE)
VARYING = re.compile(r"\b[0-9a-f]{8}\b|\d{4}-\d\d-\d\dT[\d:.]+Z")
MARK = "@@ status "


def pattern(shown: str) -> str:
    def line(text: str) -> str:
        if text.strip() == "…":
            return r"(?:.*\n)*?"
        return ".*".join(map(re.escape, text.split("…"))) + r"\n"

    return "".join(map(line, VARYING.sub("ID", shown).splitlines()))


def main(page: str, *login: str) -> int:
    blocks = BLOCK.findall(Path(page).read_text(encoding="utf-8"))
    steps = [(typed.replace("\n> ", "\n"), shown) for typed, shown in STEP.findall("".join(blocks))]
    script = "".join(f'{typed}echo "{MARK}$?"\n' for typed, _ in steps)
    session = subprocess.run(
        [*login, f"bash -lc {shlex.quote(script)}"], stdout=subprocess.PIPE, text=True, check=False
    )
    results = re.findall(rf"(.*?){MARK}(\d+)\n", session.stdout, re.DOTALL)
    failures = int(not steps or len(results) != len(steps))
    for (typed, shown), (printed, status) in zip(steps, results):
        # A command that is shown without output must succeed.
        if not re.fullmatch(pattern(shown), VARYING.sub("ID", printed)) or (
            status != "0" and not shown
        ):
            print(f"$ {typed}{printed}(status {status})")
            failures += 1
    print(f"{page}: {len(results)} of {len(steps)} commands ran, with {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
