"""A MkDocs hook: a file of the repository that a page links to becomes a page of the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([\w./-]+\.py)\)")


def on_files(files, config):
    linked = {path for page in files.documentation_pages() for path in OUTSIDE.findall(page.content_string)}
    for path in sorted(linked):
        if (ROOT / path).is_file():  # Otherwise the build reports the link.
            code = (ROOT / path).read_text(encoding="utf-8")
            page = f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n````python\n{code}````\n"
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, f"{path}.md", content=page, inclusion=unlisted))
    return files


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(r"](\1.md)", markdown)
