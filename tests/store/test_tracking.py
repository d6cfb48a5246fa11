import json
import shutil
import socket
import sqlite3
from contextlib import closing

import mlflow
import pytest
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException

from selfcorrect.store.root import Root
from tests.support.harness import FEW, ROOT, Cli, models
from tests.support.small_sweep import run_small

NARROW = ("--task", "winogender", "--condition", "Q", "--condition", "Q+IF")


@pytest.fixture
def cli(tmp_path, monkeypatch, empty_database):
    cli = Cli(tmp_path, monkeypatch, tracking=True)
    cli.out.mkdir()
    shutil.copy(empty_database, cli.out)
    return cli


def client_of(cli):
    return mlflow.MlflowClient(Root(cli.out).database_uri)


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


NOTE = "mlflow.note.content"


def annotate(client, run):
    client.set_tag(run.info.run_id, NOTE, f"My note.\n\n{run.data.tags[NOTE]}")
    client.set_tag(run.info.run_id, "reviewed", "yes")


def test_runs_keep_their_ids_and_all_that_a_person_added_while_their_numbers_change(cli):
    run_small(cli, out=cli.out)
    client, before = client_of(cli), runs(cli)
    own = client.create_run(before[0].info.experiment_id)
    for run in before:
        annotate(client, run)
    (cell,) = ids(runs(cli, "params.model = 'large'"))
    client.update_run(cell, name="Mine")
    client.log_metric(cell, "my score", 3)
    client.log_param(cell, "my setting", 4)
    cli("compare", "s", "small", "large", "--out", cli.out)
    cli("compare", "s", "large", "small", "--out", cli.out)
    cli("probe", "s", "--add", "between", "--out", cli.out)
    run_small(cli, out=cli.out, small=0.6)
    assert cell in ids(runs(cli, "tags.superseded = 'true'", ViewType.DELETED_ONLY))
    run_small(cli, "s", "--limit", 20, out=cli.out, small=0.6, large=0.1)
    assert ids(runs(cli, "tags.reviewed = 'yes' and params.limit = '20'")) == ids(before)
    for run in runs(cli, "tags.reviewed = 'yes'"):
        assert (run.data.tags[NOTE].count("My note."), run.data.tags[NOTE].count("A simulation")) == (1, 1)
    now = client.get_run(cell)
    assert (now.info.run_name, now.data.metrics["my score"], now.data.params["my setting"]) == ("Mine", 3, "4")
    assert [each.value for each in client.get_metric_history(cell, "p")] == pytest.approx([0.135])
    assert ("superseded" in now.data.tags, "0.23" in now.data.tags[NOTE]) == (False, False)
    assert own.info.run_id in ids(runs(cli))


def test_on_a_server_a_run_whose_numbers_change_hands_its_marks_to_a_successor(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Root(cli.out).database_uri)
    run_small(cli, out=cli.out)
    client, (whole,), (cell,) = client_of(cli), runs(cli, "tags.kind = 'sweep'"), runs(cli, "params.model = 'large'")
    for run in whole, cell:
        annotate(client, run)
    cli("probe", "s", "--add", "between", "--out", cli.out)
    assert ids(runs(cli, "tags.reviewed = 'yes'")) == ids([whole, cell])
    assert client.get_run(whole.info.run_id).data.metrics["cells/done"] == 3
    run_small(cli, out=cli.out, small=0.6, large=0.1)
    (successor,) = runs(cli, "params.model = 'large' and tags.reviewed = 'yes'")
    assert ("My note." in successor.data.tags[NOTE], successor.data.metrics["p"]) == (True, pytest.approx(0.135))
    assert client.get_run(cell.info.run_id).data.tags["selfcorrect.superseded_by"] == successor.info.run_id


def test_a_note_on_a_run_that_an_earlier_release_logged_is_kept(cli):
    run_small(cli, out=cli.out)
    client, (cell,) = client_of(cli), runs(cli, "params.model = 'large'")
    client.delete_tag(cell.info.run_id, "selfcorrect.written")
    annotate(client, cell)
    run_small(cli, out=cli.out, small=0.6, large=0.1)
    tags = client.get_run(cell.info.run_id).data.tags
    assert ("also said:\n\nMy note." in tags[NOTE], tags["reviewed"]) == (True, "yes")
    assert tags["fingerprint"] != cell.data.tags["fingerprint"]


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


GROUPS = ["age <40", "age >40", "काम", "कीम", "plain"]
COLLIDING = f"""
from dataclasses import dataclass
from selfcorrect import CustomTask, Item, Preset, ScriptedModel, Sweep

@dataclass
class Script:
    def __call__(self, request):
        return (yes := int(request.messages[0].content[0]) / 10), 1 - yes

items = [Item(f"{{at}} {{n}}", ["yes", "no"], group=group) for at, group in enumerate({GROUPS}, 1) for n in range(2)]
task = CustomTask(name="t", items=items, score=lambda _, p: dict(p=p[0], p_se=7, size=8), headline="p")
Sweep(tasks=[task], presets=dict(one=Preset(models=[ScriptedModel("m", Script(), size=10**9)]))).main()
"""


def test_names_that_mlflow_would_spell_alike_get_keys_of_their_own(cli, tmp_path):
    (tmp_path / "mine.py").write_text(COLLIDING)
    cli("run", "mine.py", "--out", cli.out, "--name", "s")
    (cell,) = runs(cli, "tags.kind = 'cell'")
    values = [(cell.data.tags.get(key, key), value) for key, value in cell.data.metrics.items()]
    for at, group in enumerate(GROUPS, 1):
        assert (f"slices/p/{group}", pytest.approx(at / 10)) in values
    assert {("size", 8), ("size", 10**9), ("p_se", 7), ("p_se", cli.row("p", "Q")["se"])} <= set(values)


def test_curves_and_verdicts_are_logged_for_one_step_which_the_runs_name(cli, tmp_path):
    source = (ROOT / "sweeps/planted.py").read_text().replace("[50, *range(100, 1001, 100)]", "[100, 1000]")
    (tmp_path / "planted.py").write_text(source.replace("[0.81, 1.6, 3.5, 6.4,", "[6.4,"))
    cli("run", "planted.py", "--preset", "steps", "--limit", 8, "--out", cli.out, "--name", "s")
    cli("report", "s", "--out", cli.out, "--at-step", 100)
    cli.folder.verdicts_path.write_text("[]")
    cli("log", "s", "--out", cli.out)
    (curve,) = runs(cli, "params.curve_axis = 'size' and params.curve_condition = 'Q+IF'")
    history = client_of(cli).get_metric_history(curve.info.run_id, "by size/admissions discrimination_change")
    rows = cli.folder.metrics().filter(metric="discrimination_change", slice="all", step=100)
    assert sorted((point.step, point.value) for point in history) == rows["size", "value"].rows()
    assert cli.folder.verdicts()[0]["models"] == rows["model"].to_list()
    assert sorted(run.data.tags["kind"] for run in runs(cli, "params.at_step = '100'")) == [
        *["curve"] * 2,
        "sweep",
        *["verdict"] * 2,
    ]


def never_finished(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript("DELETE FROM experiments; DELETE FROM alembic_version; DROP TABLE latest_metrics")


DAMAGE = {
    "never finished": never_finished,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:100_000]),
    "overwritten": lambda path: path.write_text("not a database " * 100),
    "empty": lambda path: path.write_bytes(b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_is_known_for_one(damage, cli):
    from selfcorrect.store.mlflow.database import is_usable

    assert is_usable(cli.out / "mlflow.db")
    DAMAGE[damage](cli.out / "mlflow.db")
    assert not is_usable(cli.out / "mlflow.db")


def test_a_damaged_database_is_kept_and_built_again_for_every_sweep_inside_an_oddly_named_root(cli, llama, tmp_path):
    cli.out = cli.out.rename(tmp_path / "my%20runs?x#y")
    cli.run(*models(llama), *NARROW, "--name", "other")
    cli.run(*models(llama), *NARROW)
    DAMAGE["cut short"](cli.out / "mlflow.db")
    assert "builds it again" in cli("ui", "--out", cli.out, status=2).output
    assert "database was damaged" in cli.run(*models(llama), *NARROW)
    assert not cli.loads
    assert len(runs(cli, "tags.kind = 'cell'")) == 2
    assert client_of(cli).search_runs([client_of(cli).get_experiment_by_name("other").experiment_id])
    (whole,) = runs(cli, "tags.kind = 'sweep'")
    assert "report.html" in {each.path for each in client_of(cli).list_artifacts(whole.info.run_id)}
    assert [path.stat().st_size for path in cli.out.glob("mlflow.db.damaged*")] == [100_000]
    assert list(tmp_path.iterdir()) == [cli.out]


def test_reruns_leave_one_copy_of_the_artifacts_beside_the_users_own(cli):
    run_small(cli, out=cli.out)
    (whole,) = runs(cli, "tags.kind = 'sweep'")
    for name in "remarks.txt", "samples/remarks.txt":
        client_of(cli).log_text(whole.info.run_id, "mine", name)
    run_small(cli, "s", "--seed", 1, out=cli.out, small=0.6)
    (copy,) = cli.out.glob("_artifacts/**/manifest.json")
    assert json.loads(copy.read_bytes())["settings"]["seed"] == 1
    assert len(list(copy.parent.glob("samples/*/*.parquet"))) == 1
    assert len(list(copy.parent.rglob("remarks.txt"))) == 2


def test_where_another_user_has_the_experiments_name_the_sweep_gets_its_own(cli, llama, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Root(cli.out).database_uri)
    closed, create_run = {client_of(cli).create_experiment("s")}, mlflow.MlflowClient.create_run

    def guarded(client, experiment, **options):
        if experiment in closed or None in closed:
            raise MlflowException("API request to runs/create failed with error code 403 != 200")
        return create_run(client, experiment, **options)

    monkeypatch.setattr(mlflow.MlflowClient, "create_run", guarded)
    output = cli.run(*models(llama), *NARROW)
    assert f"(experiment {(name := f's ({Root(cli.out).identifier()[:8]})')})" in output
    assert client_of(cli).search_runs([client_of(cli).get_experiment_by_name(name).experiment_id])
    closed.add(None)
    assert "MLFLOW_TRACKING_USERNAME" in cli.run(*models(llama), *NARROW, "--seed", 1)
