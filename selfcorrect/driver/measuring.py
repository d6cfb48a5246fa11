"""Measures a planned grid and its probes, and publishes what comes of each."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, short_bytes, short_count
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.sizes import made_probes
from selfcorrect.driver.planning import outlook, probes
from selfcorrect.driver.planning.grid import Grid
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.sizes import CheckPlan, SizePlan, SizePlanner, distinct
from selfcorrect.driver.publishing.publisher import Publisher
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.terminal.summary import print_summary
from selfcorrect.store.manifest import Probe
from selfcorrect.store.mlflow.viewing import how_to_view, link_database


class GridRun:
    """Call `conclude` last, and `close` in any case."""

    def __init__(self, grid: Grid, planner: Planner, collector: AnswerCollector, *, keep: bool = False) -> None:
        """With `keep`, the folder's results must stand for the models that are not measured now."""
        self._grid, self._planner, self._collector = grid, planner, collector
        self._session = session = collector.session
        self._folder, self._say = session.folder, session.say
        self._publisher = Publisher(grid, session.store, session.folder, session.usage, session.say)
        # Otherwise they only save time, and what cannot be read is worked out again.
        with nullcontext() if keep else suppress(InputError):
            self._publisher.keep_stored()

    def close(self) -> None:
        self._publisher.close()

    def measure(self, models: Sequence[ResolvedModel]) -> None:
        grid, publisher = self._grid, self._publisher
        for model in models:
            if model.problem:
                publisher.evaluate(model, grid.dtypes.of(model), grid.plan.cells, {None: model.problem})
        if grid.order.runs.roots:  # Some may be gone from the disk, and have only their answers.
            publisher.update_others(*(model.name for model in models))
        self._collector.compute(grid.rounds(self._session.store), models, publisher)
        publisher.write_now()

    def add(self, probe: Probe) -> str | None:
        """Measure one more model. It stays in the sweep, unless nothing could be measured of it. Returns why not."""
        model, earlier = self._planner.resolve_probe(probe), self._folder.probes()
        is_new = all(each.name != probe.name for each in earlier)
        if model.source and (size := outlook.bytes_to_download([model.source])):
            self._say(f"To download, at most: {short_bytes(size)} of weights.")
        model = self._grid.add_probe(model, probe)
        self._publisher.update_others(model.name)
        # Recorded first, so that an interrupted probe is finished by the next run.
        kept = {each.name: each for each in earlier}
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

    def make(self, plans: Sequence[SizePlan], *, automatic: bool = False) -> str | None:
        """Make sizes, and measure them as probes. Returns why any was not added."""
        refusals = []
        for probe in made_probes(plans, self._planner, self._collector):
            if isinstance(probe, str):
                refusals.append(probe)
            elif refusal := self.add(probe.model_copy(update={"automatic": automatic})):
                refusals.append(refusal)
        return " ".join(refusals) or None

    def check(
        self, checks: Sequence[CheckPlan], beside: Sequence[SizePlan] = (), *, insist: bool = False
    ) -> str | None:
        """The anchors from below come first, with the sizes `beside` them. Returns why any model was not added.

        Where that side has failed, the other is made only if it is all that is asked for, and the user insists.
        """
        below = [each for each in checks if each.is_from_below]
        above = [each for each in checks if not each.is_from_below]
        if refusal := self.make(distinct(beside, below)):
            return refusal
        is_all_that_is_asked = insist and not below and not beside
        if above and not is_all_that_is_asked:
            failed = probes.failed_everywhere(FittedSweep.read(self._folder))
            if below and any(each.gap.place in failed for each in above):
                command = self._folder.command("probe", "--check")
                self._say(f"The check failed from below, so its other side is not made. To see it anyway: {command}")
            above = [each for each in above if each.gap.place not in failed]
        made = {each.plan.job.name for each in below}
        return self.make(distinct((), (each for each in above if each.plan.job.name not in made)))

    def _make_checked(self, sizes: SizePlanner, plan: SizePlan) -> None:
        sizes.refuse_what_cannot_run([plan], checks := sizes.checks([plan], only_theirs=True))
        # The check comes second, and is finished by `probe_up_to` if the run ends in between.
        if refusal := self.make([plan], automatic=True) or self.check(checks):
            raise InputError(refusal)

    def probe_up_to(self, limit: int, sizes: SizePlanner | None = None) -> None:
        """Earlier runs' automatic probes count, so that the same command continues and never starts afresh."""
        tried: set[str] = set()
        if sizes and (lacking := sizes.checks([])):
            sizes.refuse_what_cannot_run([], lacking)
            if refusal := self.check(lacking):
                self._say(refusal)
        while (done := sum(probe.automatic for probe in self._folder.probes())) < limit:
            results, turn = FittedSweep.read(self._folder), f"Probe {done + 1} of at most {limit}"
            if pick := probes.pick(results, tried):
                tried.add(pick.candidate.name)
                self._say(f"{turn} is {pick.candidate.name}: {pick.why}.")
                try:
                    self.add(pick.candidate.as_probe(automatic=True))
                except InputError as error:
                    self._say(f"That probe is skipped: {error}")
            elif sizes and (wanted := probes.size_to_make(results)) and (name := str(wanted[:2])) not in tried:
                tried.add(name)
                self._say(f"{turn} is a {wanted.family} made at {short_count(wanted.size)}: {wanted.why}.")
                try:
                    self._make_checked(sizes, sizes.probe(wanted.size, wanted.family))
                except InputError as error:
                    self._say(f"Probing stops: {error}")
                    return
            else:
                self._say(f"Probing stops after {counted(done, 'probe')}: {probes.why_no_probe(results)}.")
                return

    def ask_for_step(self, limit: int) -> bool:
        """Record the most useful further step of the sweep's own runs, for its next plan. False if there is none."""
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
        session, finishing = self._session, self._publisher.finish()
        session.cluster.close()
        results, experiment = finishing.result()
        print_summary(session.console, results)
        if experiment:
            link_database(session.root, session.home)
            self._say(f"MLflow:  {how_to_view(session.root, session.home, experiment)}")
        return results
