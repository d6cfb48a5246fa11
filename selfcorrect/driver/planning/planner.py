"""Turns a `SweepConfig` into a `PlannedGrid`, with every check that can be made before computing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import short_bytes
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.config.resuming import stored_manifest
from selfcorrect.config.sweep_config import SweepConfig
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.planning import candidates, preview, user_runs
from selfcorrect.driver.planning.cells import build_tasks, choose_cells
from selfcorrect.driver.planning.dtypes import ModelDtypes
from selfcorrect.driver.planning.engines import EngineChoice
from selfcorrect.driver.planning.generated_text import GeneratedText
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.outdated import refuse_outdated_models
from selfcorrect.driver.planning.servers import ServerCheck
from selfcorrect.engine.resolve import ResolvedModel, resolve
from selfcorrect.models.spec import Model, ModelSpec, absolute_if_folder
from selfcorrect.store.manifest import Candidate, Manifest, Probe
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Setup
from selfcorrect.training.recipes import TrainingRecipe, check_trainable

LookUp = Callable[[Sequence[ModelSpec], Timeouts], list[ResolvedModel]]


def _check_shards(models: Sequence[ResolvedModel], shards: int | None) -> None:
    """Refuse more shards than any model can use. It runs before Ray starts, which would offer a core for each."""
    limits = [model.source.footprint.max_shards for model in models if model.source]
    if shards and limits and shards > max(limits):
        reason = f"has more than {max(limits)} layers" if max(limits) > 1 else "can be split"
        raise InputError(f"--shards {shards} is too many: no model here {reason}.")


class Planner:
    """Plans a sweep. It can plan again once missing text has been generated, and looks models up only once."""

    def __init__(self, context: RunContext, config: SweepConfig, look_up: LookUp = resolve) -> None:
        self._look_up = look_up
        self._context, self._config, settings = context, config, config.settings
        self.dtypes = ModelDtypes(settings.dtypes, context.store, lambda: context.cluster.wide_dtype())
        trains_adapters = isinstance(config.recipe, TrainingRecipe) and bool(config.recipe.lora_rank)
        self.engine = EngineChoice(
            context, config.engine, settings.dtype, lambda: [*self._models, *self._runs.models], trains_adapters
        )
        self._servers = ServerCheck(context.store, context.say)
        self.generated = GeneratedText(self.dtypes, self.engine, self._servers, context.timeouts)
        data = Path(settings.data) if settings.data else None
        self.setup = Setup(
            source=DataSource(STARTER_FOLDER if settings.starter else data, STARTER_FOLDER),
            written=self.generated,
            prompts=Path(settings.prompts) if settings.prompts else None,
            instructions=settings.instructions,
            cot_tokens=settings.cot_tokens,
            seed=settings.seed,
            wordings=settings.wordings,
        )
        self._candidates: list[Candidate] | None = None

    def resolve_probe(self, probe: Probe) -> ResolvedModel:
        name = str((self._context.root.path / probe.made.folder).resolve()) if probe.made else probe.name
        spec = self._config.model_objects.get(name) or Model(name, family=probe.family, step=probe.step)
        if probe.family and not isinstance(spec, str):
            spec = replace(spec, family=probe.family)
        return replace(self._look_up([spec], self._context.timeouts)[0], name=probe.name)

    @cached_property
    def _runs(self) -> user_runs.PlacedRuns:
        return user_runs.place(
            self._config.runs, self._context, lambda specs: self._look_up(specs, self._context.timeouts)
        )

    @cached_property
    def _models(self) -> list[ResolvedModel]:
        models = self._look_up(self._config.models, self._context.timeouts)
        _check_shards([*models, *self._runs.models], self._context.machine.shards)
        return models

    @cached_property
    def _earlier_probes(self) -> list[tuple[ResolvedModel, Probe]]:
        folder, taken = self._context.folder, {absolute_if_folder(model.name) for model in self._models}
        taken |= {Probe.at_step(step, automatic=False).name for step in folder.probed_steps()}  # The recipe makes them.
        try:
            return [(self.resolve_probe(probe), probe) for probe in folder.probes() if probe.name not in taken]
        except InputError as error:
            raise InputError(f"{error} To go on without a probe, remove it from {folder.probes_path}.") from error

    def _grid_without_models(self, *, announce: bool) -> PlannedGrid:
        config, source = self._config, self.setup.source
        self.generated.missing.clear()
        tasks = build_tasks(config, self.setup)
        cells = choose_cells(tasks.values(), config, self.setup, self._context.say if announce else lambda _: None)
        if announce:
            models = [*self._models, *self._runs.models, *(model for model, _ in self._earlier_probes)]
            sources = [model.source for model in models if model.source]
            sizes = {
                "weights": preview.bytes_to_download(sources),
                "benchmarks": source.bytes_to_download([file for task in cells for file in task.files]),
            }
            text = " and ".join(f"{short_bytes(size)} of {what}" for what, size in sizes.items() if size) or "nothing"
            if config.probes:
                text += ", not counting probes"
            self._context.say(f"To download, at most: {text}.")
        specs = {key: config.tasks[key] for key, task in tasks.items() if task in cells}
        name = self._context.folder.name
        return PlannedGrid(
            name, config, specs, cells, source, self.generated.fingerprint, self.dtypes, self.engine, self._servers
        )

    def _add_earlier_probes(self, grid: PlannedGrid) -> None:
        for model, probe in sorted(self._earlier_probes, key=lambda pair: pair[1].made is not None):
            if (made := probe.made) and made.siblings_hash != grid.hash_of(made.smaller, made.parent):
                grid.training_notes.append(
                    f"{probe.name} is left out, since {made.parent} or {made.smaller}, between which it was made, "
                    "has changed or left the sweep."
                )
            else:
                grid.add_probe(model, probe)

    def plan(self, *, announce: bool = False) -> PlannedGrid:
        """Return the grid with all its models. With `announce`, say what will be downloaded."""
        grid = self._grid_without_models(announce=announce)
        if stored := stored_manifest(self._context.folder):
            grid.corrected = stored.corrected
        grid.add(self._models)
        user_runs.add_runs(grid, self._runs, self._context)
        if isinstance(self._config.recipe, TrainingRecipe):
            for model in grid.models:
                check_trainable(model)
        if not self._config.recipe:
            self._add_earlier_probes(grid)
            grid.known_siblings = candidates.known_siblings(self._config.known_models, grid.records)
            if self._candidates is None:
                self._candidates = candidates.gather(
                    self._config.candidates, grid.records, self._context.say, self._context.timeouts
                )
            grid.candidates = self._candidates
        return grid

    def plan_as_stored(self, manifest: Manifest) -> PlannedGrid:
        """Return the grid as it was last run, to add a probe to. Its models are taken from the manifest."""
        grid = self._grid_without_models(announce=False)
        if not grid.asks_the_same_as(manifest) or self.generated.missing:
            raise InputError(
                f"the data, prompts or engine have changed since {manifest.name} ran, so a probe would not be "
                "comparable. Run the sweep again first."
            )
        refuse_outdated_models(manifest, self.engine)
        grid.records, grid.candidates, grid.corrected = list(manifest.models), manifest.candidates, manifest.corrected
        grid.known_siblings, grid.training = manifest.known_siblings, list(manifest.training)
        grid.left_out, grid.training_notes = manifest.left_out, manifest.training_notes
        return grid
