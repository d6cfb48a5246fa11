"""The things that the driver can be asked. Each plans, computes and publishes, in that order."""

from contextlib import closing
from dataclasses import replace

from selfcorrect.config.order import Order
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.making import add_made
from selfcorrect.driver.computing.material import write_lacking
from selfcorrect.driver.made_sizes import SizeMaker, SizePlanner
from selfcorrect.driver.measuring import GridRun
from selfcorrect.driver.planning import corrections, narrowing, outlook
from selfcorrect.driver.planning.dtypes import MaterialOverflowed
from selfcorrect.driver.planning.grid import Grid
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.work import find_work
from selfcorrect.driver.session import Session
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import Probe, Usage


def _complete_grid(order: Order, planner: Planner, collector: AnswerCollector) -> Grid:
    """All that can be checked is checked by the first plan. It lacks only the items and models yet to be made."""
    session, grid = collector.session, planner.plan(announce=True)
    for line in outlook.remarks(grid):
        session.say_once(line)
    while planner.material.lacks:
        write_lacking(planner.material, collector)
        grid = grid if session.dry_run else planner.plan()
    if order.recipe:
        add_made(order.recipe, grid, planner, collector)
    if not planner.material.lacks:
        narrowing.keep_earlier_tables(session, grid)
    found = corrections.notes(session.folder, grid.settings, grid.records, grid.task_records, grid.plan.cells)
    grid.corrected = list(dict.fromkeys(found))
    for line in outlook.remarks(grid):
        session.say_once(line)
    return grid


def _with_probed_steps(session: Session, order: Order) -> Order:
    recipe = order.recipe and order.recipe.with_steps(session.folder.probed_steps())
    return replace(order, recipe=recipe) if recipe else order


def run(session: Session, order: Order) -> FittedSweep:
    while True:
        order = _with_probed_steps(session, order)
        planner = Planner(session, order)
        collector = AnswerCollector(session, planner)
        try:
            grid = _complete_grid(order, planner, collector)
            sizes = SizePlanner(session, grid, order.making) if order.making else None
            with closing(GridRun(grid, planner, collector)) as grid_run:
                grid_run.measure(grid.models)
                if sizes:
                    SizeMaker(sizes, grid_run, planner, collector).probe_up_to(order.probes)
                elif not order.recipe:
                    grid_run.probe_up_to(order.probes)
                elif grid_run.ask_for_step(order.probes):
                    continue
                return grid_run.conclude()
        except MaterialOverflowed as error:  # At most once for each model that writes.
            session.say(f"{error} It starts again now.")
            session.usage = Usage()


def dry_run(session: Session, order: Order) -> list[str]:
    """Returns why any models cannot be measured."""
    order = _with_probed_steps(session, order)
    planner = Planner(session, order)
    grid = _complete_grid(order, planner, AnswerCollector(session, planner))
    outlook.print_dry_run(session.console, grid, find_work(grid.rounds(session.store), grid.dtypes, grid.models))
    return [f"{model.name}: {model.problem}." for model in grid.models if model.problem]


def add_probe(session: Session, order: Order, probe: Probe) -> tuple[FittedSweep, str | None]:
    """Also returns why the probe was not added, if it was not."""
    planner = Planner(session, order)
    grid = planner.plan_as_recorded(session.folder.manifest())
    with closing(GridRun(grid, planner, AnswerCollector(session, planner), keep=True)) as grid_run:
        refusal = grid_run.add(probe)
        return grid_run.conclude(), refusal
