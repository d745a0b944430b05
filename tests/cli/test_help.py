"""--help, the reference that is made of it, and completion. To update: python -m tests.cli.test_help"""

import io
import subprocess
from pathlib import Path

from rich.console import Console

import treadle
from treadle.cli.app import app

REFERENCE = Path(__file__).parents[2] / "docs/commands.md"
OPENING = """\
# Commands

What `--help` prints for each command. [The terminal agent](cli.md) is the guide.
`python -m tests.cli.test_help` writes this page.
"""


def sections(command, words):
    console = Console(file=io.StringIO(), width=100, color_system=None)
    app.help_print(words, console=console)
    text = console.file.getvalue().replace(app.help_epilogue, "") if words else console.file.getvalue()
    lines = "\n".join(line.rstrip() for line in text.strip().splitlines())
    yield f"## {' '.join(['treadle', *words])}\n\n```text\n{lines}\n```\n"
    for name in command:
        if not name.startswith("-"):
            yield from sections(command[name], [*words, name])


def reference():
    return "\n".join([OPENING, *sections(app, [])])


def test_the_reference_is_current():
    assert REFERENCE.read_text("utf-8") == reference()


def test_help_imports_nothing_heavy(cli):
    done = cli("run", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--verify" in done.stdout and "cyclopts" in imported
    heavy = {"pydantic", "aiohttp", "genai_prices", "prompt_toolkit", "temporalio", "treadle.providers"}
    assert not heavy & imported


def test_version(cli):
    assert cli("--version").stdout == f"{treadle.__version__}\n"


def test_bash_completes_commands_and_flags(cli):
    script = cli("completion", "bash").stdout

    def completed(*words):
        line = f"COMP_WORDS=(treadle {' '.join(words)}); COMP_CWORD={len(words)}; _treadle"
        asking = f'{script}\n{line}; echo "${{COMPREPLY[@]}}"'
        return subprocess.run(
            ["bash"], input=asking, capture_output=True, text=True, env=cli.env
        ).stdout.split()

    assert completed("res") == ["resume"]
    assert completed("resume", "--app") == ["--approve"]


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
