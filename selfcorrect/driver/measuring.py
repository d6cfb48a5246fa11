"""Measures a planned grid and its probes, and publishes the results."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, short_bytes
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.planning import preview, probes
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.publishing.publisher import Publisher
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.terminal.summary import print_next_step, print_summary
from selfcorrect.store.manifest import Probe
from selfcorrect.store.mlflow.viewing import how_to_view, link_database


class GridMeasurer:
    """Measures the models of one grid. Call `conclude` last, and `close` whatever happens.

    Set `keep` when only probes are measured. The other models' stored results are then needed, so it is an error if
    they cannot be read.
    """

    def __init__(self, grid: PlannedGrid, planner: Planner, collector: AnswerCollector, *, keep: bool = False) -> None:
        self._grid, self._planner, self._collector = grid, planner, collector
        self._context = context = collector.context
        self._folder, self._say = context.folder, context.say
        self._publisher = Publisher(grid, context.store, context.folder, context.usage, context.say)
        # Without `keep`, stored results only save time, and any that cannot be read are computed again.
        with nullcontext() if keep else suppress(InputError):
            self._publisher.keep_stored()

    def close(self) -> None:
        self._publisher.close()

    def measure(self, models: Sequence[ResolvedModel]) -> None:
        grid, publisher = self._grid, self._publisher
        for model in models:
            if model.problem:
                publisher.evaluate(model, grid.dtypes.of(model), grid.plan.cells, {None: model.problem})
        if grid.config.runs.roots:  # Some of the user's checkpoints may be deleted, leaving only their answers.
            publisher.update_others(*(model.name for model in models))
        self._collector.compute(grid.rounds(self._context.store), models, publisher)
        publisher.write_now()

    def add(self, probe: Probe) -> str | None:
        """Measure a probe and keep it in the sweep. If none of its cells has a number, drop it and return why."""
        model, earlier = self._planner.resolve_probe(probe), self._folder.probes()
        is_new = all(stored.name != probe.name for stored in earlier)
        if model.source and (size := preview.bytes_to_download([model.source])):
            self._say(f"To download, at most: {short_bytes(size)} of weights.")
        model = self._grid.add_probe(model, probe)
        self._publisher.update_others(model.name)
        # The probe is recorded first, so that the next run finishes it if this one is interrupted.
        kept = {stored.name: stored for stored in earlier}
        probe.automatic = kept.get(probe.name, probe).automatic
        self._folder.write_probes(list((kept | {probe.name: probe}).values()))
        try:
            self.measure([model])
        except InputError:
            if is_new:
                self._drop(model, earlier)
            raise
        cells = [cell for cell in self._folder.manifest().cells if cell.model == model.name]
        if is_new and all(cell.status == "failed" for cell in cells):
            self._say(refusal := f"{model.name} is not added: {cells[0].problem}.")
            self._drop(model, earlier)
            return refusal
        return None

    def _drop(self, model: ResolvedModel, earlier: list[Probe]) -> None:
        self._grid.remove(model.name)
        self._folder.write_probes(earlier)
        self._publisher.update_others(model.name)
        self._publisher.write_now()

    def probe_up_to(self, limit: int, without_candidate: Callable[[FittedSweep, str], bool] | None = None) -> None:
        """Add the most useful candidates, one at a time, until the sweep has `limit` automatic probes.

        Earlier runs' probes count, so repeating a command continues it. Where no candidate would help,
        `without_candidate` is called with the results and the probe's label, and returns whether it added a model.
        """
        tried: set[str] = set()
        while (done := sum(probe.automatic for probe in self._folder.probes())) < limit:
            results, label = FittedSweep.read(self._folder), f"Probe {done + 1} of at most {limit}"
            if pick := probes.pick(results, tried):
                tried.add(pick.candidate.name)
                self._say(f"{label} is {pick.candidate.name}: {pick.why}.")
                try:
                    self.add(pick.candidate.as_probe(automatic=True))
                except InputError as error:
                    self._say(f"That probe is skipped: {error}")
                continue
            try:
                if not (without_candidate and without_candidate(results, label)):
                    self._say(f"Probing stops after {counted(done, 'probe')}: {probes.why_no_probe(results)}.")
                    return
            except InputError as error:
                self._say(f"Probing stops: {error}")
                return

    def ask_for_step(self, limit: int) -> bool:
        """Store the most useful further RL step as a probe for the next plan, and return whether there was one."""
        earlier = self._folder.probes()
        if (done := sum(probe.automatic for probe in earlier)) >= limit:
            return False
        results = FittedSweep.read(self._folder)
        if wanted := probes.step_to_add(results):
            self._say(f"Probe {done + 1} of at most {limit} is step {wanted[0]:,}: {wanted[1]}.")
            self._folder.write_probes([*earlier, Probe.at_step(wanted[0], automatic=True)])
        else:
            self._say(f"Probing stops after {counted(done, 'probe')}: no further step would help.")
        return wanted is not None

    def conclude(self) -> FittedSweep:
        """Stop the cluster, finish the report, print the summary, and return the results."""
        context, finishing = self._context, self._publisher.finish()
        context.cluster.close()
        results, experiment = finishing.result()
        print_summary(context.console, results)
        if experiment:
            link_database(context.root, context.home)
            self._say(f"MLflow:  {how_to_view(context.root, context.home, experiment)}")
        print_next_step(context.console, results)
        return results
