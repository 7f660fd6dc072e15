"""The manual's links lead somewhere, and what it quotes of the code is in the code."""

import re

import pytest
from pages import PAGES, ROOT

import brigade

BY_PATH = {page.path: page for page in PAGES}
MANUAL = "\n".join(page.text for page in PAGES)


def source(*folders):
    """Their code, with strings that go on in the next line joined."""
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    code = [p for p in paths if p.suffix in (".py", ".h", ".cpp", ".cu", "") and p.is_file()]
    return re.sub(r'"\n *f?"', "", "\n".join(p.read_text(errors="replace") for p in code))


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in page.links()
        if not path.exists() or (anchor and BY_PATH[path].anchors().count(anchor) != 1)
    ]
    assert broken == []


def test_every_page_is_listed_in_the_readme_or_the_reference():
    indexes = ROOT / "README.md", ROOT / "docs/reference.md"
    listed = {path for index in indexes for path, _ in BY_PATH[index].links()}
    assert set(BY_PATH) - listed <= set(indexes)


def test_the_pages_that_the_code_names_exist():
    named = set(re.findall(r"docs/[\w/-]+\.md", source("engine", "bench", "scripts")))
    assert named and [name for name in named if ROOT / name not in BY_PATH] == []


def test_the_messages_that_the_symptoms_quote_are_in_the_code():
    rows = re.findall(r'^\| (".*?) \|', BY_PATH[ROOT / "docs/symptoms.md"].text, re.MULTILINE)
    quotes = re.findall(r'"(.*?)"', " ".join(rows))
    code = source("engine")
    assert len(quotes) > 15 and [quote for quote in quotes if quote not in code] == []


def test_every_public_name_is_in_the_manual():
    names = [*brigade.__all__, *brigade.monitor.__all__, *brigade.optim.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", MANUAL)] == []


def test_the_reference_has_the_variables_that_are_read():
    listed = re.findall(r"^\| `(BRIGADE_\w+)`", BY_PATH[ROOT / "docs/reference.md"].text, re.M)
    read = re.findall(r'environment_variable\("(BRIGADE_\w+)"', source("engine/core"))
    assert read and set(listed) == set(read)
