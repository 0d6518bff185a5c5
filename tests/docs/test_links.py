"""The links, anchors and source paths in the docs lead somewhere, and so do the code's mentions of the docs."""

import os
import re
from pathlib import Path

import pytest

from tests.docs.blocks import PAGES, ROOT, prose_of, text_of

ALL_PAGES = [*PAGES, "CHANGELOG.md", "benchmarks/README.md"]
_CODE_FOLDERS = ("benchmarks", "compile_engine", "docker", "examples", "metadata", "ops", "passes", "runner", "tests")
_CODE_SUFFIXES = (".py", ".h", ".cpp", ".html", ".ipynb", ".Dockerfile")
CODE_FILES = [
    Path(parent, name)
    for folder in _CODE_FOLDERS
    for parent, _, names in os.walk(ROOT / folder)
    for name in names
    if name.endswith(_CODE_SUFFIXES)
]


def anchors_of(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    without_code = re.sub(r"`[^`]*`", "code", prose_of(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code) if "://" not in link]


def leads_somewhere(link, folder):
    path, _, anchor = link.partition("#")
    target = folder / path
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", ALL_PAGES)
def test_links_and_anchors(page):
    file = ROOT / page
    links = [file.name + link if link.startswith("#") else link for link in links_of(page)]
    assert [link for link in links if not leads_somewhere(link, file.parent)] == []


def test_the_index_links_to_every_page():
    linked = {(ROOT / "docs" / link.partition("#")[0]).resolve() for link in links_of("docs/README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in linked] == ["docs/README.md"]


@pytest.mark.parametrize("page", ALL_PAGES)
def test_source_paths(page):
    """A path starts at the root or in the package. Only the internals name source files and folders in short."""
    prose = prose_of(page)
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|h|cpp))`", prose)
    if "internals" in page:
        paths += re.findall(r"`(\w[\w/]*/)`", prose)
        file_names = {file.name for file in CODE_FILES}
        assert set(re.findall(r"`(\w+\.(?:py|h|cpp))`", prose)) - file_names == set()
    missing = [path for path in paths if not (ROOT / path).exists() and not (ROOT / "compile_engine" / path).exists()]
    assert missing == []
    for module in re.findall(r"python -m ([a-z_.]*[a-z])\b(?!\.[A-Z])", text_of(page)):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


def test_the_code_mentions_only_pages_that_exist():
    broken = []
    for file in [*CODE_FILES, ROOT / "Makefile", ROOT / "pyproject.toml"]:
        mentions = re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(encoding="utf-8"))
        broken += [f"{file}: {mention}" for mention in mentions if not leads_somewhere(mention, ROOT)]
    assert broken == []
