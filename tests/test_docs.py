"""The manual's links, examples and rules."""

import re

import pytest
from products import PROJECT


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
    }


def dead_links(directory):
    dead = []
    for page in [*directory.glob("*.md"), *directory.glob("docs/*.md"), directory / "tests/lab/README.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {file}#{anchor}")
    return dead


@pytest.mark.any_release
def test_no_link_is_dead():
    assert dead_links(PROJECT) == []


def test_no_recipe_repeats_gpus_per_task_on_srun():
    """Inside a job with --cpus-per-task or --gpus-per-task, that is a fatal error on Slurm 23.11.0 to 23.11.6."""
    first_example = (PROJECT / "README.md").read_text().split("```")[1]
    steps = re.findall(r"^ *srun .*", (PROJECT / "docs/recipes.md").read_text() + first_example, re.MULTILINE)
    assert len(steps) > 10 and not [step for step in steps if "--gpus-per-task" in step]


def examples(page):
    """Each command that the page shows after a prompt, with its output."""
    blocks = re.findall(r"```console\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)
    return [tuple(example.split("\n", 1)) for block in blocks for example in f"\n{block}".split("\n$ ")[1:]]


@pytest.mark.any_release
@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/command.md"])
def test_the_examples_print_what_the_page_shows(lab, page):
    cluster = lab(vendors=True)
    cluster.leave_free([1, 2, 3, 7])
    assert examples(page)
    for command, shown in examples(page):
        assert cluster.run(f"({command}) 2>&1", check=False).out.strip() == shown.strip(), command


@pytest.mark.any_release
def test_make_test_has_a_test_of_each_rule():
    rules = (PROJECT / "docs/architecture.md").read_text().split("## Rules")[1].split("\n## ")[0]
    tests = "".join(path.read_text() for path in PROJECT.glob("tests/test_*.py"))
    marks = re.findall(r"^@pytest.mark.rule\((\d+)\)(.*?)^def ", tests, re.MULTILINE | re.DOTALL)
    tested = {number for number, others in marks if not re.search(r"@pytest.mark.(slow|thorough)", others)}
    assert tested == set(re.findall(r"^(\d+)\. ", rules, re.MULTILINE)) and len(tested) == 10
