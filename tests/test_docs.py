"""The docs against the code."""

import re
import shlex
from pathlib import Path

import pytest
import test_matrix

from benchmarks.quality import STUDIES, study_tables
from tokeneng.cards import catalog
from tokeneng.cards.results import MEASUREMENTS
from tokeneng.cli import main
from tokeneng.plumbing.files import read_json

ROOT = Path(__file__).parents[1]


def test_the_compatibility_table_is_the_matrix():
    listed = re.findall(r"\| `(\w+)` \|$", (ROOT / "docs" / "compatibility.md").read_text(), re.MULTILINE)
    assert listed == [name.removeprefix("test_") for name in vars(test_matrix) if name.startswith("test_")]


def test_every_method_and_family_is_documented():
    for page, names in (("methods.md", catalog.METHODS), ("exporting.md", catalog.FAMILIES)):
        assert [name for name in names if f"| `{name}` |" not in (ROOT / "docs" / page).read_text()] == []


def test_the_results_page_has_the_cards_figures():
    page = (ROOT / "docs" / "results.md").read_text()
    assert [name for name in STUDIES if not all(table in page for table in study_tables(name))] == []


@pytest.mark.parametrize("method", catalog.METHODS)
def test_no_default_is_worse_than_its_base_model(method):
    runs = [run for path in MEASUREMENTS.iterdir() for run in read_json(path)["runs"]]
    verdicts = [run["verdict"] for run in runs if method in run["name"].split("+")]
    assert verdicts and "worse" not in verdicts


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_commands_in_the_docs_parse():
    pages = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    commands = re.findall(
        r"^(?:.* -m )?tokeneng ([a-z]+ .*)$", "\n".join(re.findall(r"```bash(.*?)```", pages, re.S)), re.M
    )
    assert len(commands) > 15
    for name, *arguments in (shlex.split(command, comments=True) for command in commands):
        main.commands[name].make_context(name, arguments)
