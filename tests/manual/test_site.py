"""The manual as mkdocs builds it."""

import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

from tests import needs
from tests.manual.pages import PAGES, ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict, so it fails on a page that the navigation lacks, and on a broken link or
    anchor.
    """
    needs.modules("mkdocs", "material")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return {
        page: page.read_text(encoding="utf-8")
        for page in folder.rglob("*.html")
        if page.name != "404.html"
    }


def test_all_that_a_page_loads_or_links_to_by_a_path_is_in_the_site(site):
    for page, html in site.items():
        for tag, address in re.findall(r'<(\w+) [^>]*?\b(?:href|src)="([^"]*)"', html):
            parts = urlsplit(address)
            if parts.netloc:
                assert tag == "a", f"{page.name} fetches {address}"
            else:
                assert (page.parent / unquote(parts.path)).exists(), (
                    f"{page.name} links to {address}"
                )


def test_files_outside_docs_get_pages(site):
    shown = {page.stem: html for page, html in site.items() if page.parent.name == "repository"}
    assert "add_generation_prompt" in shown["src_tinsmith_chat_chatml_jinja"]
    assert 'href="examples_grpo_toml.html"' in shown["examples"]
    assert 'href="../training.html"' in shown["README_md"]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+)\.md", PAGES["README"].read_text(encoding="utf-8")))
    assert linked == PAGES.keys() - {"README"}
