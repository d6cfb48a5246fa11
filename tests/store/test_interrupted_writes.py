"""Every write of several files leaves the old ones or the new ones, wherever it is killed or finds the disk full."""

import errno
import io
import os
import random
import shutil
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from selfcorrect import InputError, StorageError, load_results, load_samples
from selfcorrect.cli.main import main
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import stored_sweeps
from selfcorrect.store.transaction import Transaction
from tests.support.harness import write_lines
from tests.support.small_sweep import SOURCE, run_small

NEED_SPACE = ("open", "fsync", "mkdir", "rename", "replace")
# These are single files that say what a sweep is to do, and are written before the work so that it can resume.
WRITTEN_AHEAD = (".lock", "_store.json", "probes.json", "dtypes.json")


@contextmanager
def before_each_file_operation(call):
    turn, is_inside = threading.RLock(), False

    def watched(name, operation):
        def wrapper(*arguments, **options):
            nonlocal is_inside
            with turn:
                if not is_inside and (name != "open" or "w" in [*arguments, options.get("mode", "r")][1]):
                    is_inside = True
                    try:
                        call(name)
                    finally:
                        is_inside = False
                return operation(*arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for module, name in (io, "open"), *((os, each) for each in (*NEED_SPACE[1:], "unlink", "rmdir")):
            patch.setattr(module, name, watched(name, getattr(module, name)))
        patch.setattr(shutil, "open", watched("open", open), raising=False)
        yield


def files_in(folder, *, hidden=True):
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        str(name): (folder / name).read_bytes()
        for name in names
        if name.name not in WRITTEN_AHEAD and name.parts[0] != "_answers"
        if hidden or not any(part.startswith(".") for part in name.parts)
    }


def copy_of(folder, to):
    """No file is changed in place, so links will do."""
    return shutil.copytree(folder, to, copy_function=os.link)


def log_of(model, right):
    log = {"results": {"t": {"acc,none": right / 4}}, "config": {"model_args": f"pretrained={model}"}, "date": 1}
    write_lines(Path(f"logs/{model}/results_2025-01-01T00-00-00.json"), [log])
    asked = {"arguments": [["?", {}]], "resps": [["x"]], "filtered_resps": ["x"]}
    rows = [{"doc_id": item, "acc": float(item < right), **asked} for item in range(4)]
    write_lines(Path(f"logs/{model}/samples_t_2025-01-01T00-00-00.jsonl"), rows)


def a_rerun(cli):
    Path("s.py").write_text(SOURCE.format(rates={"small": 0.7, "other": 0.1}))
    return "run", "s.py", "--name", "s", "--condition", "Q"


def a_second_import(cli):
    log_of("m-1b", 1)
    cli("import", "logs")
    log_of("m-2b", 3)
    return "import", "logs"


def an_import_of_a_bundle(cli):
    cli("export", "s", "--bundle", "s.zip")
    return "import", "s.zip", "--name", "theirs"


def a_second_export(cli, *where):
    cli("export", "s", *where)
    run_small(cli, small=0.7)
    return "export", "s", *where, "--replace"


WRITES = {
    "rerun": a_rerun,
    "probe": lambda _: ("probe", "s", "--add", "between"),
    "logs": a_second_import,
    "import of a bundle": an_import_of_a_bundle,
    "report": lambda _: ("report", "s", "--sharp-factor", "3"),
    "compare": lambda _: ("compare", "s", "small", "large"),
    "export": lambda cli: a_second_export(cli, "--to", "mlruns/paper"),
    "bundle": lambda cli: a_second_export(cli, "--bundle", "mlruns/paper/s.zip"),
    "prompts": lambda _: ("prompts", "mlruns/prompts"),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_all_or_nothing_under_a_kill_and_on_a_full_disk(write, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("selfcorrect.driver.publishing.publisher._WRITE_SECONDS", 1000)
    run_small(cli)
    command, root, killed, operations = WRITES[write](cli), tmp_path / "mlruns", [], []
    before, start = files_in(root), copy_of(root, tmp_path / "start")

    def as_if_killed(operation):
        """A copy of the folder is what a kill would leave, since no cleanup code runs on it."""
        operations.append(operation)
        killed.append(copy_of(root, tmp_path / f"killed/{len(killed)}"))

    with before_each_file_operation(as_if_killed):
        cli(*command)
    after, outcomes = files_in(root), set()
    # A rerun that narrows the sweep first keeps a copy of its tables, in a write of its own.
    kept = {name: content for name, content in after.items() if name.startswith("_earlier")}
    assert kept or write != "rerun"
    for left in killed:
        seen = files_in(left, hidden=False).items()
        assert seen <= (before | kept).items() or seen <= after.items(), "old and new files are found together"
        stored_sweeps(Root(left))  # Completes or drops what was interrupted.
        found = {name: content for name, content in files_in(left).items() if not name.endswith(".partial")}
        assert found in (before, before | kept, after)
        assert not list(left.rglob(".selfcorrect*"))
        outcomes.add(found == after)
    assert outcomes == {True, False}

    changed = [name for name in before if before[name] != after.get(name)]
    failing = [at for at, name in enumerate(operations) if name in NEED_SPACE]
    last_move = max(at for at, name in enumerate(operations) if name == "rename")
    for full_from in [*random.Random(write).sample(failing, 4), last_move]:
        shutil.rmtree(root)
        copy_of(start, root)
        count = iter(range(10**6))

        def fill_disk(operation, count=count, full_from=full_from):
            if next(count) >= full_from and operation in NEED_SPACE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with before_each_file_operation(fill_disk):
            result = CliRunner().invoke(main, command, catch_exceptions=False)
        cli("status")
        if (found := files_in(root)) in (before, before | kept):
            assert "No space left" in result.output
        else:
            assert found.keys() == after.keys()
            assert [name for name in changed if found.get(name) == before[name]] == []


def test_a_reader_completes_a_killed_commit_and_never_mixes_two(cli, tmp_path):
    run_small(cli)
    earlier, root, killed = load_results("s"), tmp_path / "mlruns", []

    def as_if_killed(_):
        if not killed and not (root / "s/manifest.json").exists():
            killed.append(copy_of(root, tmp_path / "killed"))

    with before_each_file_operation(as_if_killed):
        run_small(cli, small=0.8, large=0.1)
    results = load_results("s", *killed)
    assert results.metrics.filter(metric="p")["value"].to_list() == pytest.approx([0.835, 0.135])
    assert results.scores["value"].mean() == pytest.approx(0.485)
    with pytest.raises(InputError, match="has changed since"):
        _ = earlier.samples


def test_samples_of_another_run_are_not_read(cli, tmp_path):
    run_small(cli)
    shutil.copytree("mlruns/s/samples", "samples")
    run_small(cli, small=0.8, large=0.1)
    shutil.copytree("samples", "mlruns/s/samples", dirs_exist_ok=True)
    assert "damaged" in cli("show", "s", status=2).output
    with pytest.raises(InputError, match="damaged"):
        load_samples("s")


def test_a_reader_leaves_a_live_writers_files_and_those_of_another_machine(tmp_path, monkeypatch):
    with Transaction(folder := tmp_path / "folder") as writer:
        writer.write("a", b"new")
        Transaction(folder).recover()
        unlocked = shutil.copytree(folder, tmp_path / "unlocked")
        writer.commit()
    assert files_in(folder) == {"a": b"new"}
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    Transaction(unlocked).recover()
    assert list(unlocked.rglob("a"))
    with Transaction(unlocked):
        pass
    assert list(unlocked.iterdir()) == []


def test_nothing_is_committed_after_a_failed_write(tmp_path):
    with Transaction(tmp_path) as transaction:
        transaction.write("a", b"new")
        with suppress(StorageError):
            transaction.write("a/b", b"a is no folder")
        with pytest.raises(StorageError):
            transaction.commit()
    assert list(tmp_path.iterdir()) == []
