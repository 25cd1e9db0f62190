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


def test_no_recipe_repeats_gpus_per_task_on_srun():
    """Inside a job with --cpus-per-task or --gpus-per-task, that is a fatal error on Slurm 23.11.0 to 23.11.6."""
    first_example = (PROJECT / "README.md").read_text().split("```")[1]
    steps = re.findall(r"^ *srun .*", (PROJECT / "docs/recipes.md").read_text() + first_example, re.MULTILINE)
    assert len(steps) > 10 and not [step for step in steps if "--gpus-per-task" in step]
