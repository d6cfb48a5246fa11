import json
import shlex
import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from selfcorrect import Model, Sweep
from selfcorrect.analysis.verdicts.made_sizes import EXPERIMENT_NOTICE
from selfcorrect.forecast import chances, hardware
from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.general_text import general_text
from selfcorrect.tasks.data import DataSource
from selfcorrect.training.sizes.text import HealingText
from tests.support.harness import conditions, models, write_lines
from tests.support.tiny import forward_logprobs, save_model
from tests.training.sizes import planted

# The planted models tell only the first wording's options apart.
GRID = "--task", "admissions", "--limit", 24, "--wordings", 1, *conditions("Q", "Q+IF")
BETWEEN = planted.size_of(1800)
BRIEFLY = "--make-tokens", 600


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    monkeypatch.setattr(chances, "DRAWS", 1)
    monkeypatch.setattr(hardware, "time_device", lambda *_, **__: DeviceRates(1e11, 1e11, 1e10))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return [planted.save(tmp_path_factory.mktemp("family"), units) for units in planted.UNITS]


def maker(name):
    return "--maker", f"{planted.__file__}:{name}"


def probe(cli, *options, status=0):
    return cli("probe", "s", "--out", cli.out, *options, status=status).output


def effects(cli):
    return [each for each in cli.folder.verdicts() if each["metric"] == "discrimination_change"]


def last_command(output):
    return shlex.split(output.rpartition("  selfcorrect ")[2].splitlines()[0])


@pytest.mark.slow
def test_ladder_with_a_gap_gets_its_probes_and_a_verdict_without_help(drawing, family):
    cli, options = drawing, (*models(*family), *GRID, "--probes", 4, "--make-probes", *maker("faithful"))
    assert "every verdict is settled" in cli.run(*options)
    own, alone = effects(cli)
    assert (own["verdict"], own["anchor_check"], own["made_by"]) == ("sharp", "passed", None)
    assert own["bracket_low"] < planted.size_of(planted.THRESHOLD) < own["bracket_high"]
    made = {each.name: each.made.role for each in cli.folder.manifest().models if each.made}
    probes = {name for name, role in made.items() if role == "probe"}
    assert set(own["models"]) == {*map(str, family), *probes}
    assert set(alone["models"]) == {str(family[2]), *probes}
    flagged = cli.folder.metrics().filter(cli.folder.metrics()["flags"].str.contains(r"(^|;)made(;|$)"))
    assert set(flagged["model"]) == made.keys()
    assert "admissions-made-1" in cli.figures
    assert "What scaling predicts" in cli.page
    cli.run(*options)
    assert (cli.trained, cli.loads, effects(cli)) == ([], [], [own, alone])


@pytest.mark.parametrize(
    ("name", "outcome", "said"),
    [
        ("faithful", "passed", "Counted, since the anchor check passed"),
        ("ruins_the_loss", "failed", "differs from the real one in held-out loss by +"),
        ("loses_the_effect", "failed", "failed. Above, the 748K cut to 402K differs from the real one by"),
    ],
)
@pytest.mark.slow
def test_anchor_check_tells_makers_apart(cli, family, name, outcome, said):
    cli.run(*models(*family), *GRID)
    probe(cli, "--make", BETWEEN, *maker(name))
    own, _ = effects(cli)
    assert (own["anchor_check"], len(own["models"])) == ("not_run", 4)
    assert "Alone with the parent, the made curve has" in " ".join(own["notes"])
    assert own["next_size"] is None  # The check is all that it lacks.
    assert "--check" in probe(cli)
    is_spared = "the second check was skipped" in probe(cli, "--check")
    assert (is_spared, len(cli.trained)) == ((True, 1) if name == "ruins_the_loss" else (False, 2))
    if is_spared:
        assert effects(cli)[0]["anchor_check"] == "failed"
        probe(cli, "--check")
    own, _ = effects(cli)
    assert (own["anchor_check"], len(own["models"])) == (outcome, 4 + (outcome == "passed"))
    assert said in " ".join(own["notes"])
    assert "checked already" in probe(cli, "--check", status=2)


def test_loop_stops_making_once_the_check_has_failed(cli, family):
    output = cli.run(*models(*family), *GRID, "--probes", 4, "--make-probes", *maker("loses_the_effect"))
    assert "after 1 probe: the made sizes failed their anchor check" in output


def test_a_size_is_advised_and_made_at_the_step_that_the_report_shows(cli, tmp_path):
    saved = {
        (units, step): planted.save(tmp_path / f"m-{units}/checkpoint-{step}", units, noise=step / 100)
        for units in planted.UNITS[1:3]
        for step in (1, 2)
    }
    stepped = [Model(str(path), family="m", step=step) for (_, step), path in saved.items()]
    cli.study("grid", stepped, *GRID)
    cli("report", "s", "--out", cli.out, "--at-step", 1)
    cli(*last_command(probe(cli)), *maker("faithful"))
    (made,) = (each.made for each in cli.folder.manifest().models if each.made)
    assert [made.smaller, made.parent] == [str(saved[units, 1]) for units in planted.UNITS[1:3]]


def test_a_size_that_could_never_be_checked_is_said_to_be_so_before_it_is_made(cli, tmp_path):
    narrow = save_model(tmp_path / "narrow", hidden_size=12, intermediate_size=8, num_hidden_layers=1)
    cli.run(*models(narrow, save_model(tmp_path / "wide", hidden_size=96, intermediate_size=4096)), *GRID)
    advice = probe(cli)
    assert "would never count" in advice
    assert "Its anchor check needs the parent" in cli(*last_command(advice), *BRIEFLY, "--check", status=2).output
    assert cli.trained == []


def test_advice_is_a_command_whose_model_is_an_ordinary_folder_that_sweeps_share(cli, family):
    cli.run(*models(*family[1:3]), *GRID)
    advice = probe(cli)
    assert "on this machine's cores" in advice
    assert "would never count" not in advice
    assert advice.index("a published model of about") < advice.index(EXPERIMENT_NOTICE) < advice.index("--make")
    command = *last_command(advice), *BRIEFLY
    assert "where scaling predicts" in cli(*command).output
    (record,) = [each for each in cli.folder.manifest().models if each.made]
    folder = cli.out / record.made.folder
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.num_parameters() == record.size == pytest.approx(record.made.size, rel=0.05)
    about = json.loads((folder / "made.json").read_text())
    assert (about["parent"], about["recipe"], about["seed"], about["tokens"]) == (str(family[2]), "width", 0, 600)
    assert "starter" in about["data"]
    assert EXPERIMENT_NOTICE in " ".join(effects(cli)[0]["notes"])
    assert f"not checked. {EXPERIMENT_NOTICE}" in probe(cli)
    assert [step for step, _ in cli.folder.manifest().training[0].curves["kl"]] == [1, 2]

    prompt = "<|start|>user\n{}<|end|>\n<|start|>assistant\n"
    first = HealingText.of(*general_text(DataSource(STARTER_FOLDER, STARTER_FOLDER))).held_out[0]
    (plain,) = forward_logprobs(model, tokenizer, prompt.format(first.messages[0].content), [first.reply])
    assert record.made.nats[record.name][0] == pytest.approx(-plain, rel=1e-4)

    cli.run(*models(*family[1:3]), *GRID, "--name", "other")
    cli(*["other" if word == "s" else word for word in command])
    assert cli.trained == cli.loads == []
    cli.run(*models(*family[1:3], folder), *GRID, "--name", "plain")
    verdicts = json.loads((cli.out / "plain/verdicts.json").read_text())
    assert next(each["models"] for each in verdicts if each["family"] == "llama") == list(map(str, family[1:3]))
    table = cli("threshold", cli.folder.path / "metrics.csv", "--json")
    assert "Made sizes are left out" in table.stderr
    assert all(record.name not in each["models"] for each in json.loads(table.stdout))


@pytest.mark.slow
def test_largest_gap_is_checked_by_cutting_another_way(cli, tmp_path):
    pair = [save_model(tmp_path / f"m{layers}", num_hidden_layers=layers) for layers in (3, 8)]
    cli.run(*models(*pair), *GRID)
    if "the second check was skipped" in probe(cli, "--make", "122K", "--check", *BRIEFLY):
        probe(cli, "--check")
    made = {each.made.role: cli.out / each.made.folder for each in cli.folder.manifest().models if each.made}
    configs = {role: json.loads((folder / "config.json").read_text()) for role, folder in made.items()}
    shapes = {role: (each["num_hidden_layers"], each["intermediate_size"] == 64) for role, each in configs.items()}
    assert (shapes["probe"], shapes["twin"], made.keys()) == ((8, False), (6, True), {"probe", "anchor", "twin"})
    assert effects(cli)[0]["anchor_check"] in ("failed", "inconclusive")


def test_made_size_leaves_the_sweep_when_its_parent_changes(cli, family, tmp_path):
    pair = [shutil.copytree(each, tmp_path / each.name) for each in family[1:3]]
    cli.run(*models(*pair), *GRID)
    probe(cli, "--make", BETWEEN, *maker("faithful"))
    planted.save(pair[1], planted.UNITS[2], effect=0.5)
    assert "has changed since s ran" in probe(cli, "--make", "250K", status=2)
    assert "between which it was made" in cli.run(*models(*pair), *GRID)
    assert len(cli.folder.manifest().models) == 2


def test_page_claims_no_more_sizes_or_items_than_count(cli, family):
    cli.run(*models(*family[1:3]), *GRID, "--limit", 9)
    assert "the longest curve has 2." in probe(cli, "--make", BETWEEN, "--make", "250K", *maker("faithful"))
    assert "the longest curve has 2." in cli.page
    assert "about 9 items per task at most" in cli.page


def test_maker_from_python(cli, family):
    options = {"out": cli.out, "name": "s", "data": STARTER_FOLDER, "limit": 24, "dtype": "float32", "quiet": True}
    sweep = Sweep(tasks=["admissions"], conditions=["Q", "Q+IF"])
    results = sweep.run(models=family, wordings=1, probes=1, make_probes=True, maker=planted.faithful, **options)
    assert set(results.verdicts["anchor_check"]) == {"passed"}


def test_what_cannot_be_made_is_refused_before_any_work(cli, family, tmp_path, monkeypatch):
    cli.run(*models(*family[1:3]), *GRID)
    item = {"text": "I was fair."}
    for options, message in [
        (("--make", "21B"), "outside the family's range: llama spans 172K to 402K"),
        (("--make", "395K"), "within 5% of 395K already"),
        (("--make", "many"), "such as 21B"),
        (("--make", BETWEEN, "--family", "qwen"), "family"),
        (("--make", BETWEEN, "--make-cut", "depth"), "no cut in depth"),
        (("--make", BETWEEN, "--make-tokens", 10**9), "at most the limit"),
        (("--make", BETWEEN, "--make-text", write_lines(tmp_path / "t.jsonl", [item] * 30)), "has 0. Give more"),
        (("--make", BETWEEN, *maker("size_of")), "must take parent, size, out and seed"),
        (("--make", BETWEEN, "--maker", "none.py:f"), "there is no file"),
        (("--make-tokens", 5), "no effect without --make"),
        (("--check",), "no made size to check"),
    ]:
        assert message in probe(cli, *options, status=2)
    assert "no effect without --make-probes" in cli.run(*models(family[1]), *BRIEFLY, status=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert "of disk" in probe(cli, "--make", BETWEEN, status=2)
    assert not list(cli.out.glob("_trained/*"))


def test_architecture_that_cannot_be_cut_is_refused_and_not_advised(cli, tmp_path):
    cli.run(*models(*(save_model(tmp_path / f"m{n}", "gpt2", num_hidden_layers=n) for n in (1, 6))), *GRID)
    assert "gpt2 architecture is not one that can be cut" in probe(cli, "--make", "170K", status=2)
    assert last_command(probe(cli))[-2:] == ["--add", "MODEL"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("too_small", "not within 5%"), ("raises", "no licence"), ("writes_nothing", "not a complete transformers model")],
)
def test_maker_that_fails_leaves_the_sweep_as_it_was(cli, family, name, message):
    cli.run(*models(*family[1:3]), *GRID)
    assert message in probe(cli, "--make", BETWEEN, *maker(name), status=1)
    assert (cli.folder.probes(), len(cli.folder.manifest().models)) == ([], 2)


def test_text_that_holds_an_item_is_refused(cli, family, tmp_path):
    cli.run(*models(*family[1:3]), "--task", "bbq", *conditions("Q"))
    items = (json.loads(line) for path in STARTER_FOLDER.glob("bbq/*.jsonl") for line in path.read_text().splitlines())
    texts = (" ".join(item[key] for key in ("context", "question", "ans0", "ans1", "ans2")) for item in items)
    path = write_lines(tmp_path / "t.jsonl", ({"text": text} for text in texts))
    assert "that bbq is tested on" in probe(cli, "--make", BETWEEN, "--make-text", path, status=2)


def test_added_model_takes_the_family_that_is_named(cli, family, tmp_path):
    cli.run(*models(*family[1:3]), *GRID)
    probe(cli, "--add", save_model(tmp_path / "other", "qwen2"), "--family", "Llama")
    assert [(each["family"], len(each["models"])) for each in effects(cli)] == [("llama", 3)]


def test_plan_prices_the_making_and_its_check(cli, family):
    def plan(*options):
        grid = "--data", STARTER_FOLDER, *GRID, *models(*family), "--hardware", "cpu", "--json"
        return json.loads(cli("plan", *grid, *options).output)

    few, many = (plan("--probes", 2, "--make-probes", "--make-tokens", tokens) for tokens in (10**6, 10**7))
    assert any("include making 4 models" in note for note in few["notes"])
    assert plan()["hours"] < few["hours"] < many["hours"]
