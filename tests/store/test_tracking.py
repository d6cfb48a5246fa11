import shutil
import socket

import mlflow
import pytest
from mlflow.entities import ViewType

from tests.support.harness import FEW, Cli, models

NARROW = ("--task", "winogender", "--condition", "Q", "--condition", "Q+IF")


@pytest.fixture
def cli(tmp_path, monkeypatch, empty_database):
    cli = Cli(tmp_path, monkeypatch, tracking=True)
    cli.out.mkdir()
    shutil.copy(empty_database, cli.out)
    return cli


def client_of(cli):
    return mlflow.MlflowClient(f"sqlite:///{cli.out}/mlflow.db")


def runs(cli, query="", view=ViewType.ACTIVE_ONLY):
    client = client_of(cli)
    return client.search_runs([client.get_experiment_by_name("s").experiment_id], query, view)


def ids(found):
    return {run.info.run_id for run in found}


def test_cells_curves_and_artifacts_are_logged_once(cli, ladder):
    grid = [*models(*ladder[1:3], *ladder[4:6]), *NARROW]
    cli.run(*grid)
    assert len(runs(cli, "tags.kind = 'cell'")) == 8
    changes = cli.folder.metrics().filter(metric="pearson_r_change")
    row = changes.filter(model=str(ladder[4])).row(0, named=True)
    query = f"params.condition = 'Q+IF' and params.task = 'winogender' and metrics.size = {row['size']}"
    (cell,) = runs(cli, f"{query} and params.step = '50'")
    assert cell.data.metrics["pearson_r_change"] == row["value"]
    assert cell.data.metrics["pearson_r_change_ci_low"] == row["ci_low"]
    assert "model-written" in cell.data.tags["mlflow.note.content"]
    (curve,) = runs(cli, "params.curve_axis = 'size' and params.curve_condition = 'Q+IF'")
    history = client_of(cli).get_metric_history(curve.info.run_id, "by size/winogender pearson_r_change")
    assert sorted((point.step, point.value) for point in history) == changes.filter(step=100)["size", "value"].rows()
    (whole,) = runs(cli, "tags.kind = 'sweep'")
    artifacts = {artifact.path for artifact in client_of(cli).list_artifacts(whole.info.run_id)}
    assert artifacts >= {"metrics.csv", "manifest.json", "samples"}
    before = ids(runs(cli))
    cli.run(*grid)
    assert ids(runs(cli, view=ViewType.ALL)) == before


def test_changed_settings_supersede_earlier_runs_and_leave_the_users_own(cli, llama):
    cli.run(*models(llama), *NARROW)
    before = runs(cli)
    own = client_of(cli).create_run(before[0].info.experiment_id)
    cli.run(*models(llama), *NARROW, "--limit", 12)
    assert ids(runs(cli, "tags.superseded = 'true'", ViewType.DELETED_ONLY)) == ids(before)
    assert len(runs(cli, "params.limit = '12'")) == len(before)
    assert own.info.run_id in ids(runs(cli))


def test_run_that_was_interrupted_while_being_logged_is_replaced(cli, llama, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "log_batch", interrupt)
        cli.run(*models(llama), *NARROW, status=130)
    cli.run(*models(llama), *NARROW)
    assert sorted(run.data.params["condition"] for run in runs(cli, "tags.kind = 'cell'")) == ["Q", "Q+IF"]


def test_sweep_goes_on_when_the_server_is_down_and_is_logged_later(cli, llama, monkeypatch):
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
        output = cli.run(*models(llama), *NARROW)
        cli("log", "s", "--out", cli.out, status=1)
    assert "`selfcorrect log s" in output
    assert "secret" not in output
    cli("log", "s", "--out", cli.out)
    assert len(runs(cli, "tags.kind = 'cell'")) == 2


def test_default_root_is_linked_where_a_bare_mlflow_ui_looks(cli, llama, tmp_path):
    cli.out.rename(tmp_path / "mlruns")
    assert "mlflow ui (experiment grid)" in cli("run", *FEW, *models(llama), *NARROW).output
    assert (tmp_path / "mlflow.db").resolve() == tmp_path / "mlruns" / "mlflow.db"


@pytest.mark.parametrize("command", [("log", "s"), ("ui",)])
def test_a_moved_root_keeps_its_artifacts(command, cli, llama, tmp_path, monkeypatch):
    cli.run(*models(llama), *NARROW)
    before = ids(runs(cli))
    (tmp_path / "some where").mkdir()
    cli.out = cli.out.rename(tmp_path / "some where/_artifacts")
    monkeypatch.setattr("os.execve", lambda *_: None)
    cli(*command, "--out", cli.out)
    (whole,) = runs(cli, "tags.kind = 'sweep'")
    assert "report.html" in {each.path for each in client_of(cli).list_artifacts(whole.info.run_id)}
    assert ids(runs(cli, view=ViewType.ALL)) == before
    cli.run(*models(llama), *NARROW, "--limit", 12)
    assert not (tmp_path / "out").exists()


def test_another_roots_experiment_in_the_same_database_keeps_its_artifacts(cli, llama, tmp_path):
    theirs = (tmp_path / "elsewhere/_artifacts/theirs").as_uri()
    number = client_of(cli).create_experiment("theirs", theirs)
    cli.run(*models(llama), *NARROW)
    assert client_of(cli).get_experiment(number).artifact_location == theirs
