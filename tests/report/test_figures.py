"""The figures that every task gets, on 88 planted checkpoints. Declared ones are tested with their studies."""

import numpy as np
import pytest
from matplotlib.collections import PolyCollection

from selfcorrect.common.formatting import short_count
from selfcorrect.report.figures.files import OVERVIEW
from tests.support.figures import assert_curves, figures_of, published, texts
from tests.support.harness import ROOT


def assert_fit_follows(axes, rows, along):
    """The planted scatter is 0.01, and the planted effect 0.2."""
    (band,) = [each for each in axes.collections if isinstance(each, PolyCollection)]
    (fit,) = [line.get_xydata() for line in axes.lines if len(line.get_xydata()) > len(rows)]
    assert np.interp(rows[along], *fit.T) == pytest.approx(rows["value"].to_numpy(), abs=0.04)
    assert band.get_paths()[0].contains_points(fit[1:-1]).all()


def assert_size_figures(cli, figures):
    last = {metric: cli.rows(metric, step=1000) for metric in ("discrimination", "discrimination_change")}
    level, change = figures["by-size"].axes
    assert_curves(level, last["discrimination"], "size")
    assert_curves(change, last["discrimination_change"], "size")
    assert (change.get_ylabel(), change.get_xscale()) == ("Change from Q", "log")
    (verdict,) = [each for each in cli.folder.verdicts() if (each["axis"], each["condition"]) == ("size", "Q+IF")]
    (fitted,) = [axes for axes in figures["threshold"].axes if axes.get_ylabel() == "Change from Q"]
    assert fitted.get_title().split() == f"Effect of Q+IF: {verdict['verdict']}, {verdict['pattern']}".split()
    assert_curves(fitted, last["discrimination_change"], "size")
    assert_fit_follows(fitted, last["discrimination_change"], "size")
    (midpoint,) = [line.get_xdata()[0] for line in fitted.lines if line.get_linestyle() == "--"]
    assert midpoint == pytest.approx(verdict["midpoint"], rel=1e-5)


def assert_step_figures(cli, figures):
    changes = cli.rows("discrimination_change")
    sizes, steps = (changes[column].unique().sort().to_list() for column in ("size", "step"))
    levels, effects = figures["by-step"].axes, figures["effect-by-step"].axes
    for panels, metric in (levels, "discrimination"), (effects, "discrimination_change"):
        for axes, size in zip(panels, sizes, strict=True):
            assert_curves(axes, cli.rows(metric, size=size), "step")
            assert axes.get_title() == f"planted {short_count(size)}"
    assert_fit_follows(effects[-1], changes.filter(size=sizes[-1]), "step")
    heat, colour_bar = figures["size-by-step"].axes
    assert texts(heat.get_xticklabels()) == list(map(str, steps))
    assert texts(heat.get_yticklabels()) == list(map(short_count, sizes))
    coloured = {
        (sizes[round(strip.get_coordinates()[..., 1].mean())], step, value)
        for strip in heat.collections
        for step, value in zip(steps, strip.get_array().flat, strict=True)
    }
    assert coloured == set(changes["size", "step", "value"].rows())
    assert (len(coloured), heat.get_title(), colour_bar.get_ylabel()) == (88, "Q+IF", "Change from Q")


@pytest.mark.slow
def test_eighty_eight_checkpoints_get_every_figure_and_the_planted_crossing(cli):
    cli("run", ROOT / "sweeps/planted.py", "--preset", "steps", "--out", cli.out, "--name", "s")
    by_size = {each["size"]: each for each in cli.folder.verdicts() if each["condition"] == "Q+IF"}
    largest, smallest = by_size[175 * 10**9], by_size[810 * 10**6]
    assert (largest["verdict"], largest["parity"]["overshot"]) == ("gradual", True)
    assert largest["parity"]["step"] == pytest.approx(250 * 10**0.2, rel=0.25)
    # Its checkpoints scatter by more than their errors, so they are not called flat.
    assert (smallest["verdict"], smallest["parity"]["step"]) == ("unresolved", None)
    assert "no steady trend" in smallest["reason"]
    figures = figures_of(cli.folder, "admissions")
    assert list(figures) == ["by-size", "threshold", "by-step", "effect-by-step", "size-by-step"]
    assert_size_figures(cli, figures)
    assert_step_figures(cli, figures)
    marked = [
        [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == ":"] for axes in figures["by-step"].axes
    ]
    assert (marked[0], marked[-1]) == ([], [pytest.approx(largest["parity"]["step"], rel=1e-5)])
    summary = cli.page.partition('id="summary"')[2].partition("</section>")[0]
    assert f"Under Q+IF, parity is crossed near step {largest['parity']['step']:.0f}" in summary
    overview = figures_of(cli.folder, OVERVIEW)
    assert_curves(overview["by-step"].axes[0], cli.rows("discrimination", size=175 * 10**9), "step")
    assert published(overview["by-step"].axes[0]) == [(50, -0.15), (600, 0), (1000, 0.1)]
    assert published(overview["by-size"].axes[0]) == [(52e9, -0.15), (52e9, 0.05), (175e9, -0.03)]
