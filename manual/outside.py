"""A hook for mkdocs. A link from docs/ to another file of the repository gets a page that shows
that file.

So the same relative link works on a git host, and in a site that is served from anywhere.
"""

import os
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
_LANGUAGES = {
    ".py": "python",
    ".toml": "toml",
    ".jinja": "jinja",
    ".sql": "sql",
    ".json": "json",
    ".yml": "yaml",
}
_UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs = Path(config.docs_dir).resolve()
    root = docs.parent
    pages = [(page, docs / page.src_uri) for page in files.documentation_pages()]

    def place(target: Path) -> str:
        if target.is_relative_to(docs):
            return target.relative_to(docs).as_posix()
        # mkdocs would take README.md for its folder's index, and leave out a name that starts with
        # a dot.
        name = "_".join(target.relative_to(root).parts).replace(".", "_").lstrip("_")
        uri = f"repository/{name}.md"
        if files.get_file_from_path(uri) is None:
            page = File.generated(
                config, uri, content=_shown(target, root), inclusion=InclusionLevel.NOT_IN_NAV
            )
            files.append(page)
            pages.append((page, target))
        return uri

    def relinked(page: File, source: Path) -> str:
        def moved(link: re.Match[str]) -> str:
            target = Path(
                os.path.normpath((source if source.is_dir() else source.parent) / link[0])
            )
            if not (target.exists() and target.is_relative_to(root)):
                return link[0]  # mkdocs reports it
            return posixpath.relpath(place(target), posixpath.dirname(page.src_uri) or ".")

        return _LINK.sub(moved, page.content_string)

    for page, source in pages:  # the list grows meanwhile
        if source.is_dir() or source.suffix == ".md":
            page.content_string = relinked(page, source)
    return files


def _shown(target: Path, root: Path) -> str:
    title = f"# {target.relative_to(root).as_posix()}\n\n"
    if target.is_dir():
        names = sorted(
            each.name
            for each in target.iterdir()
            if each.is_file() and not each.name.startswith(".")
        )
        return _UNSEARCHED + title + "".join(f"- [`{name}`]({name})\n" for name in names)
    text = target.read_text(encoding="utf-8")
    if target.suffix == ".md":
        return _UNSEARCHED + text
    return (
        f"{_UNSEARCHED}{title}``````{_LANGUAGES.get(target.suffix, 'text')}\n{text.rstrip()}\n"
        "``````\n"
    )
