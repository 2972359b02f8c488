"""MkDocs hooks that add the README and the changelog to the site, and adapt the repository's links to it."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

REPOSITORY = Path(__file__).parents[1]
#: By a file's path in the repository, its page in the site.
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"\[((?:`[^`]*`|[^\[\]`])*)\]\((?!\w+:|#)([^)#]+)(#[^)]*)?\)")


def on_files(files, config):
    for source, page in ROOT_PAGES.items():
        files.append(File.generated(config, page, content=(REPOSITORY / source).read_text()))
    return files


def on_page_markdown(markdown, page, **_):
    site_folder = posixpath.dirname(page.file.src_uri)
    folder = "" if page.file.src_uri in ROOT_PAGES.values() else posixpath.join("docs", site_folder)

    def adapt(link):
        text, path, anchor = link[1], posixpath.normpath(posixpath.join(folder, link[2])), link[3] or ""
        if path in ROOT_PAGES or path.startswith("docs/"):
            target = ROOT_PAGES.get(path) or path.removeprefix("docs/")
            return f"[{text}]({posixpath.relpath(target, site_folder or '.')}{anchor})"
        if not (REPOSITORY / path).exists():
            return link[0]  # MkDocs reports it.
        return f"`{path}`" if text.strip("`") in path else f"{text} (`{path}`)"  # The site has no source files.

    return LINK.sub(adapt, markdown)
