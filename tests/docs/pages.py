"""Runs the Python blocks of a page, and compares what each prints with the text block after it.

`python -m tests.docs.pages PAGE` checks one page, and with `--update` rewrites its text blocks.
"""

import ast
import asyncio
import contextlib
import difflib
import inspect
import io
import itertools
import sys
import tempfile
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass
class Block:
    code: str
    line: int  # Of the opening fence, from 1.
    output: Token | None


def tokens(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page: Path) -> Iterator[Block]:
    lines = ["", *page.read_text(encoding="utf-8").split("\n")]
    for token, after in itertools.pairwise([*tokens(page), None]):
        if token.info == "python" and lines[token.map[0]].strip() != "<!-- not run -->":
            yield Block(token.content, token.map[0] + 1, after if after and after.info == "text" else None)


def printed(page: Path) -> Iterator[tuple[Block, str]]:
    """Blocks with a top-level await share one event loop. The others run outside it, as a script does."""
    sys.modules["page"] = module = types.ModuleType("page")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), asyncio.Runner() as runner:
        for block in blocks(page):
            source = "\n" * block.line + block.code  # So that a traceback names the page's own lines.
            code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            with contextlib.redirect_stdout(io.StringIO()) as out:
                if inspect.iscoroutine(pending := eval(code, vars(module))):
                    runner.run(pending)
            yield block, "".join(f"{line.rstrip()}\n" for line in out.getvalue().splitlines())


def main(page: Path, update: bool) -> int:
    wrong = [(block, got) for block, got in printed(page) if block.output and block.output.content != got]
    for block, got in wrong:
        lines = block.output.content.splitlines(True), got.splitlines(True)
        sys.stdout.writelines(difflib.unified_diff(*lines, f"{page.name}:{block.line}", "printed"))
    if update and wrong:
        lines = page.read_text(encoding="utf-8").splitlines(True)
        for block, got in reversed(wrong):
            lines[block.output.map[0] + 1 : block.output.map[1] - 1] = [got]
        page.write_text("".join(lines), encoding="utf-8")
    return int(bool(wrong) and not update)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), "--update" in sys.argv))
