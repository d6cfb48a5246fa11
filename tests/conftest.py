import gc
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

# Set before any library reads them: no test may reach the hub, or report anywhere.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
)
# The models are tiny and pytest runs two tests at once, so further threads would only contend.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Each of pytest's two processes starts on one half, and when it is idle takes tests from the end of the other's.

    So the slow ones open the halves, and those on the shared Ray all go to one process, which alone has to start it.
    """
    on_ray = [item for item in items if "shared_ray" in item.fixturenames]
    slow = [item for item in items if item.get_closest_marker("slow") and item not in on_ray]
    quick = [item for item in items if item not in on_ray and item not in slow]
    filling = max(0, len(items) // 2 - len(on_ray))
    items[:] = [*on_ray, *quick[:filling], *slow, *quick[filling:]]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes millions of objects, and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_logfinish():
    # Workers collect garbage at every load, and would walk all that has been imported so far each time.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["SELFCORRECT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut would show the difference. Real processes still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="session")
def benchmark_data():
    folder = Path(os.environ.get("SELFCORRECT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the real benchmarks: set SELFCORRECT_TEST_DATA to a folder that holds them")
    return folder


@pytest.fixture
def cli(tmp_path, monkeypatch):
    from tests.support.harness import Cli

    return Cli(tmp_path, monkeypatch)


@pytest.fixture
def drawing(tmp_path, monkeypatch):
    from tests.support.harness import Cli

    return Cli(tmp_path, monkeypatch, figures=True)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def ladder(tmp_path_factory):
    """Three sizes at three steps."""
    from tests.support.tiny import save_model

    root = tmp_path_factory.mktemp("ladder")
    return [
        save_model(root / f"{layers}-layers" / f"checkpoint-{step}", num_hidden_layers=layers, seed=layers + step)
        for layers in (1, 2, 3)
        for step in (0, 50, 100)
    ]


@pytest.fixture(scope="session")
def vllm_python():
    if not (python := os.environ.get("SELFCORRECT_TEST_VLLM")):
        pytest.skip("needs vLLM: set SELFCORRECT_TEST_VLLM to a Python that has it, as .ci/run does")
    return python


@pytest.fixture(scope="session")
def wide_llama(tmp_path_factory):
    """vLLM has no attention for heads of under 32 values."""
    from tests.support.tiny import FOR_VLLM, save_model

    return save_model(tmp_path_factory.mktemp("wide"), **FOR_VLLM)


@pytest.fixture
def own_data(tmp_path):
    """A copy of the starter items, to edit."""
    from selfcorrect.studies import STARTER_FOLDER

    return shutil.copytree(STARTER_FOLDER, tmp_path / "data")


@pytest.fixture
def server():
    from tests.support.servers import Server

    with Server() as running:
        yield running


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The hub's client, pointed at a loopback server and an empty cache."""
    from huggingface_hub import constants, hf_api

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return server


@pytest.fixture(scope="session")
def lasting_shell(tmp_path_factory):
    """For the processes that tests share."""
    from tests.support.processes import Shell

    with closing(Shell(tmp_path_factory.mktemp("lasting"))) as opened:
        yield opened


@pytest.fixture
def shell(tmp_path, lasting_shell):
    from tests.support.processes import Shell

    with closing(Shell(tmp_path, forker=lasting_shell)) as opened:
        yield opened


@pytest.fixture
def shared_ray(lasting_shell):
    """For every test that is not about how Ray starts or ends, its nodes or its jobs."""
    return lasting_shell.lasting_head()


@pytest.fixture(scope="module")
def browser():
    """For a module at a time, since Playwright keeps an event loop running that other libraries would meet."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        names = "chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            pytest.skip("needs a browser: install chromium, or run `.venv/bin/playwright install chromium`")
        # No name is looked up, so nothing but loopback can be reached.
        arguments = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with closing(playwright.chromium.launch(executable_path=path, args=arguments)) as opened:
            yield opened


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating MLflow's tables takes seconds."""
    import mlflow

    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path
