"""Every link in the docs leads to a file and a heading, and so does every mention of a page elsewhere."""

import re

import pytest

from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
FOLDERS = ("stream_rl", "examples", "deploy", "scripts", "benchmarks", "topics")
SUFFIXES = {".py", ".mjs", ".yaml", ".yml", ".json", ".toml", ""}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page.parent, page)] == []


def test_the_pages_that_other_files_name_exist():
    """The links in the config's docstrings are checked where they end up, in configuration.md."""
    files = [*ROOT.iterdir(), *(file for folder in FOLDERS for file in (ROOT / folder).rglob("*"))]
    mentions = [
        (file.name, link)
        for file in files
        if file.is_file() and file.suffix in SUFFIXES
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    ]
    assert mentions and [(name, link) for name, link in mentions if not leads_somewhere(link, ROOT)] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Docs")[2]
    assert set(re.findall(r"\(docs/(.*?)\)", table)) == {page.name for page in ROOT.glob("docs/*.md")}
