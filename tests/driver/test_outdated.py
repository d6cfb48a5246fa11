"""Numbers that today's code would measure differently are never shown beside new ones."""

import json
import shutil

from selfcorrect.engine.resolve import ResolvedModel
from tests.support.harness import conditions, models

GRID = "--task", "admissions", *conditions("Q")


def change_how_models_are_measured(monkeypatch):
    """As a release does that corrects how a model's files are read."""
    fingerprint = ResolvedModel.fingerprint
    monkeypatch.setattr(ResolvedModel, "fingerprint", lambda *given: (old := fingerprint(*given)) and old[::-1])


def test_no_probe_is_added_until_outdated_numbers_are_measured_again(cli, ladder, monkeypatch):
    probe = "probe", "s", "--out", cli.out, "--add", ladder[3]
    cli.run(*models(ladder[0]), *GRID)
    change_how_models_are_measured(monkeypatch)
    assert "Run the sweep again first" in cli(*probe, status=2).output
    for loads in 1, 0:
        cli.run(*models(ladder[0]), *GRID)
        assert len(cli.loads) == loads
    cli(*probe)


def test_no_probe_is_added_beside_a_model_that_the_first_release_asked_through_a_server(cli, ladder):
    cli.run(*models(ladder[0]), *GRID)
    manifest = json.loads(cli.folder.manifest_path.read_bytes())
    manifest["models"][0] |= {"engine": "server", "locations": [], "file_hashes": []}
    del manifest["models"][0]["flags"], manifest["models"][0]["is_outdated"]
    cli.folder.manifest_path.write_text(json.dumps(manifest))
    assert "Run the sweep again first" in cli("probe", "s", "--out", cli.out, "--add", ladder[3], status=2).output


def test_a_deleted_checkpoint_stays_out_once_the_rest_of_its_run_is_outdated(cli, ladder, tmp_path, monkeypatch):
    run = shutil.copytree(ladder[0].parent, tmp_path / "run")
    cli.run("--runs", run, *GRID)
    shutil.rmtree(run / "checkpoint-50")
    assert "kept from their answers" in cli.run("--runs", run, *GRID)
    change_how_models_are_measured(monkeypatch)
    for _ in range(2):
        assert "left out for lack of the answers" in cli.run("--runs", run, *GRID)
        assert {model.step for model in cli.folder.manifest().models} == {0, 100}


def test_a_stored_note_on_corrected_numbers_is_still_shown_after_a_rerun(cli, ladder):
    note = "These numbers replace those of an earlier release."
    cli.run(*models(ladder[0]), *GRID)
    manifest = json.loads(cli.folder.manifest_path.read_bytes())
    cli.folder.manifest_path.write_text(json.dumps(manifest | {"corrected": [note]}))
    assert note in cli.run(*models(ladder[0]), *GRID)
    assert cli.page.count(note) == 1
