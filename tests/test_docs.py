"""Every link in the manual leads somewhere."""

import re

import pytest
from products import PROJECT


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
    }


def dead_links(folder):
    dead = []
    for page in [*folder.glob("*.md"), *folder.glob("docs/*.md"), folder / "tests/lab/README.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {file}#{anchor}")
    return dead


@pytest.mark.any_release
def test_no_link_is_dead():
    assert dead_links(PROJECT) == []
