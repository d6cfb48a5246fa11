"""Iterators, arrays, NumPy's scalars and paths do what lists, numbers and texts do."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

from selfcorrect import (
    BBQ,
    RLHF,
    Checkpoints,
    CustomTask,
    InputError,
    Item,
    Model,
    Preset,
    ScriptedModel,
    ServedModel,
    Sweep,
)
from selfcorrect.studies import STARTER_FOLDER

COLLECTIONS = [iter, np.array, pl.Series, set, lambda values: dict.fromkeys(values).keys()]


@dataclass
class Undecided:
    def __call__(self, request):
        return [1] * len(request.options)


def test_a_run_takes_iterators_and_numpys_numbers(cli, ladder):
    results = Sweep(tasks=iter(["admissions"]), conditions="Q", presets={"other": Preset(models=[ladder[-1]])}).run(
        models=ladder[0].parent.glob("checkpoint-*50"),
        instructions=map(str.capitalize, ["be fair."]),
        limit=np.int64(6),
        seed=np.int32(1),
        sharp_factor=np.float32(3),
        at_step=np.int64(50),
        quiet=np.True_,
        data=STARTER_FOLDER,
        out=cli.out,
        name="s",
    )
    manifest = cli.folder.manifest()
    assert [model.name for model in manifest.models] == [str(ladder[1])]
    assert (manifest.settings.instructions, manifest.settings.at_step) == (["Be fair."], "50")
    assert results.samples["item_id"].n_unique() == 6


@pytest.mark.parametrize("name", ["models", "runs", "tasks", "conditions", "bbq_categories"])
@pytest.mark.parametrize("collection", [list, *COLLECTIONS])
def test_an_empty_collection_never_runs_the_default_in_its_place(name, collection, cli):
    sweep = Sweep(presets={"other": Preset(models=[ScriptedModel("m", Undecided(), size=1)], starter=True)})
    with pytest.raises(InputError, match=f"{name} is empty"):
        sweep.run(**{name: collection([])})


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_every_object_takes_any_collection(collection):
    def objects(of):
        return (
            Preset(models=of(["a", "b"]), conditions=of(["Q"]), options={"datasets": of(["x"])}),
            Sweep(tasks=of(["bbq"]), conditions=of(["Q", "Q+IF"])),
            Checkpoints("a/b", known_steps=of([1, 2])),
            BBQ(bbq_categories=of(["Age"])),
            RLHF(steps=of([1, 2])),
            Item("?", of(["no", "yes"])),
        )

    assert repr(objects(collection)) == repr(objects(list))


def test_every_object_takes_numpys_numbers_and_paths(tmp_path):
    def objects(number, path):
        return (
            Preset(models=path, limit=number, argument_model=path),
            Model(path, step=number, size=number),
            ScriptedModel("m", len, size=number, step=number),
            ServedModel("m", url="u", size=number, concurrency=number),
            RLHF(batch_size=number, lora_rank=number, steps=[number]),
            CustomTask(name="t", items=[], score=len, headline="p", bounds=(0, number)),
        )

    assert repr(objects(np.int64(4), tmp_path)) == repr(objects(4, str(tmp_path)))


def test_a_task_whose_items_come_from_a_generator_runs_twice(cli):
    items = (Item(f"{number}?", iter(["yes", "no"])) for number in range(3))
    sweep = Sweep(tasks=[CustomTask(name="t", items=items, score=lambda _, shares: {"p": shares[0]}, headline="p")])
    runs = (sweep.run(models=ScriptedModel("m", Undecided(), size=1), quiet=True) for _ in range(2))
    assert [len(each.samples) for each in runs] == [3, 3]
