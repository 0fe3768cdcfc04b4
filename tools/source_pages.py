"""A MkDocs hook: the docs link to source files, so the site gets a page for each of those."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
_LINK = re.compile(r"(?<=\]\()\.\./[^()#\s]+(?=[#)])")


def _outside(page: str, link: str) -> str | None:
    """The path from the repository's root, if the link leaves docs/."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page), link))
    return None if path.startswith("docs/") else path


def _listing(path: str) -> str:
    target = ROOT / path
    if target.is_dir():
        files = sorted(file.relative_to(target).as_posix() for file in target.rglob("*.py"))
        return "\n".join([f"# {path}/\n", *(_code(f"{path}/{file}", "##") for file in files)])
    return _code(path, "#")


def _code(path: str, heading: str) -> str:
    language = "python" if path.endswith(".py") else "text"
    return f"{heading} `{path}`\n\n`````{language}\n{(ROOT / path).read_text('utf-8')}\n`````\n"


def on_files(files, config):
    pages = list(files.documentation_pages())
    links = ((page.src_uri, link) for page in pages for link in _LINK.findall(page.content_string))
    for path in sorted({_outside(*each) for each in links} - {None}):
        options = {"content": _listing(path), "inclusion": InclusionLevel.NOT_IN_NAV}
        files.append(File.generated(config, f"source/{path}.md", **options))
    return files


def on_page_markdown(markdown, page, config, files):
    own = page.file.src_uri

    def moved(link):
        path = _outside(own, link[0])
        return f"{'../' * own.count('/')}source/{path}.md" if path else link[0]

    return markdown if own.startswith("source/") else _LINK.sub(moved, markdown)
