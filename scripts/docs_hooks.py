"""MkDocs hooks that add the pages at the top of the repository to the site.

Links are written as they work in a checkout. These hooks change those that enter or leave docs/,
and MkDocs then checks them like any other.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
#: The files at the top, and their pages on the site.
TOP_PAGES = {"CHANGELOG.md": "CHANGELOG.md", "LICENSE": "LICENSE.md", "SECURITY.md": "SECURITY.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each of the files at the top."""
    for name, page_name in TOP_PAGES.items():
        files.append(File.generated(config, page_name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Return a page's text, with its links as the site needs them."""
    if page.file.src_uri in TOP_PAGES.values():
        markdown = markdown.replace("](docs/", "](")
        to_top = ""
    else:
        to_top = "../" * (page.file.src_uri.count("/") + 1)
    to_docs = to_top.removeprefix("../")
    for name, page_name in TOP_PAGES.items():
        link = re.escape(f"]({to_top}{name}")
        markdown = re.sub(rf"{link}(?=[#)])", f"]({to_docs}{page_name}", markdown)
    return markdown
