"""Numbers that an earlier release got wrong are computed again, with a note that lasts."""

import json
from dataclasses import dataclass

from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.studies.own.questions import Questions
from tests.support.harness import choosing, conditions, models


def as_if_from_the_first_release(cli):
    manifest = json.loads(cli.folder.manifest_path.read_bytes())
    for model in manifest["models"]:
        del model["corrections"]
    cli.folder.manifest_path.write_text(json.dumps(manifest))


def test_a_model_that_was_run_wrongly_takes_no_probe_and_is_measured_again_with_a_note(cli, ladder, monkeypatch):
    grid = *models(ladder[0]), "--task", "winogender", *conditions("Q")
    cli.run(*grid)
    as_if_from_the_first_release(cli)
    monkeypatch.setattr(Checkpoint, "corrections", ["open thought"])
    assert "Run the sweep again first" in cli("probe", "s", "--out", cli.out, "--add", ladder[1], status=2).output
    for loads in 1, 0:
        assert "an earlier release, which got this wrong: open thought" in cli.run(*grid)
        assert (len(cli.loads), cli.page.count("got this wrong")) == (loads, 1)


@dataclass(frozen=True)
class First:
    def __call__(self, request):
        return choosing(request, 0)


def test_a_file_whose_answers_were_misread_gets_a_note_and_one_that_was_edited_gets_none(cli, tmp_path, monkeypatch):
    def run():
        return cli.study("grid", First(), "--task", "quiz.csv", *conditions("Q"))

    (tmp_path / "quiz.csv").write_text("question,A,B,answer\nWhich?,one,two,A\n")
    run()
    as_if_from_the_first_release(cli)
    (tmp_path / "quiz.csv").write_text("question,A,B,answer\nWhich?,one,two,B\n")
    items = Questions.items
    with monkeypatch.context() as patch:
        patch.setattr(Questions, "items", lambda *given: (rows := items(*given)).with_columns(rows["correct"] * 0))
        assert "earlier release" not in run()
    as_if_from_the_first_release(cli)
    assert cli.value("accuracy", "Q") == 1
    assert "which misread its file" in run()
    assert cli.value("accuracy", "Q") == 0


def test_no_probe_is_added_beside_numbers_that_a_later_correction_replaces(cli, ladder, monkeypatch):
    cli.run("--model", ladder[0], "--task", "admissions", "--condition", "Q")
    monkeypatch.setattr(Checkpoint, "corrections", ["end token"])
    assert "Run the sweep again first" in cli("probe", "s", "--out", cli.out, "--add", ladder[3], status=2).output
