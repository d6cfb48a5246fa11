from types import SimpleNamespace

from huggingface_hub import constants, utils

from selfcorrect.training import launch


def test_training_reports_nothing_although_the_hubs_client_was_imported_first(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    reports = []
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", lambda: None)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._TELEMETRY_QUEUE", SimpleNamespace(put=reports.append))
    monkeypatch.setattr("selfcorrect.training.trainers.train", lambda *_, **__: utils.send_telemetry("while training"))
    (tmp_path / "job.json").touch()
    job = SimpleNamespace(folder=tmp_path, base=SimpleNamespace(weights=None), reward=None)
    utils.send_telemetry("before")
    assert launch.attempt(job, launch.JobLaunch(SimpleNamespace(cpus=1), 1, "owner", 600), None) is None
    assert [each["topic"] for each in reports] == ["before"]
