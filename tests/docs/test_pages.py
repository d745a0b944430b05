import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, blocks, tokens


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))], ids=lambda page: page.name)
def test_a_page_prints_what_it_shows(page, python):
    done = python("-m", "tests.docs.pages", page)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        ("```python\nprint(x)\n```\n\n```text\n1\n```\n", None),
        ("```python\nprint(x)\n```\n\n```text\n2\n```\n", "-2\n+1\n"),
        ("```python\nx / 0\n```\n", 'page.md", line 11'),
        ("<!-- not run -->\n```python\nx / 0\n```\n", None),
    ],
)
def test_the_runner_notices_a_wrong_page(ending, complaint, python, tmp_path):
    start = "```python\nimport asyncio\nx = await asyncio.sleep(0, 1)\n```\n\n"
    (tmp_path / "page.md").write_text(f"{start}```python\nasyncio.run(asyncio.sleep(0))\n```\n\n{ending}")
    done = python("-m", "tests.docs.pages", "page.md")
    assert done.returncode == bool(complaint), done.stderr
    assert (complaint or "") in done.stdout + done.stderr


def anchors(page: Path) -> set[str]:
    """As GitHub makes them. The site's own are checked when it is built."""
    found, parsed = set(), tokens(page)
    for at, token in enumerate(parsed):
        if token.type == "heading_open":
            title = "".join(part.content for part in parsed[at + 1].children)
            found.add(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return found


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    broken = []
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        if not (url := urlsplit(link)).scheme:
            target = page.parent / unquote(url.path) if url.path else page
            lost = url.fragment and target.suffix == ".md"
            if not target.exists() or (lost and unquote(url.fragment) not in anchors(target)):
                broken.append(link)
    assert not broken
