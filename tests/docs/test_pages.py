"""The manual's links lead somewhere, and the names that it mentions exist in the code."""

import re

import pytest

from selfcorrect import load_results, study
from selfcorrect.analysis.estimates.metrics import FLAGS
from selfcorrect.cli.main import main
from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.studies.self_correction.bbq_data import CATEGORY_FILES
from tests.docs import findings, reference
from tests.docs.manual import PAGES, all_commands
from tests.support.harness import ROOT


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_options_commands_and_make_targets_in_the_text_exist(page):
    text, commands = page.read_text(), dict(all_commands(main))
    options = {
        name for command in commands.values() for each in command.params for name in each.opts + each.secondary_opts
    }
    assert set(re.findall(r"`(--[\w-]+)", text)) <= {*options, "--help"}
    assert set(re.findall(r"`selfcorrect (\w+)", text)) <= main.commands.keys()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


def test_the_table_of_presets_has_exactly_those_of_the_grid():
    section = (ROOT / "docs/running.md").read_text().partition("## Presets")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)[1:])
    assert sorted(re.findall(r"`(.*?)`", first_column)) == sorted(load_sweep(ROOT / "sweeps/grid.py").presets)


def test_the_method_lists_every_flag():
    section = (ROOT / "docs/method.md").read_text().partition("## Flags")[2]
    assert [flag for flag in FLAGS if f"`{flag}`" not in section] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_manual_explains_every_part_of_an_outside_study():
    text = (ROOT / "docs/python.md").read_text().partition("## A study of your own")[2]
    assert [name for name in study.__all__ if f"`{name}`" not in text] == []


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_reference_is_what_the_code_gives(path):
    assert path.read_text() == reference.PAGES[path](), "run `python -m tests.docs.reference`"


def test_the_demo_has_the_kept_conclusions_and_no_benchmark_text(drawing):
    drawing("import", findings.DEMO, "--out", drawing.out)
    results, columns = load_results("six", drawing.out), ["model", "task", "conclusion", "change", "p_holm"]
    assert results.conclusions.select(columns).rows() == findings.kept("six", "conclusions").select(columns).rows()
    assert results.samples.is_empty()


def test_the_findings_tables_are_what_the_kept_rows_give():
    text = findings.PAGE.read_text()
    assert sorted(re.findall(r"<!-- table: (\w+) -->", text)) == sorted(findings.TABLES)
    assert text == findings.page(), "run `python -m tests.docs.findings`"


def test_the_distillation_sweep_file_names_real_categories_and_the_kept_number_of_steps():
    recipe = load_sweep(findings.ROWS / "distill.py").training
    rows = findings.kept("distill", "comparisons").filter(metric="bias_score")
    assert rows["step"].n_unique() == recipe.checkpoints
    assert set(recipe.hold_out) < set(CATEGORY_FILES)
