"""Writes the advice that `selfcorrect probe` prints. Each piece of advice ends in a command."""

import shlex
from collections.abc import Iterator, Sequence
from functools import cache

from selfcorrect.analysis.verdicts.made_sizes import EXPERIMENT_NOTICE, Check
from selfcorrect.analysis.verdicts.verdict import SIZE
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, duration, short_count
from selfcorrect.common.limits import MAX_HEALING_TOKENS
from selfcorrect.driver.made_sizes.choosing import check_cut, real_ladders, siblings_around, size_to_make, why_no_anchor
from selfcorrect.driver.planning import probes
from selfcorrect.engine.resolve import resolve
from selfcorrect.forecast.hardware import choose_hardware
from selfcorrect.forecast.made_sizes import ModelToMake, models_to_make
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.made_sizes import making_flags
from selfcorrect.report.verdicts import more_data_text
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.store.manifest import Candidate
from selfcorrect.training.sizes import default_tokens

_MAX_ADVICE_SHOWN = 12
_LARGEST_ON_A_CPU = 4e9
_MORE_TOKENS = 4


class ProbeAdviser:
    """Advises published models first. Making a size comes last, and is called an experiment."""

    def __init__(self, results: FittedSweep, command: str) -> None:
        self._results, self._command, manifest = results, command, results.manifest
        self._ladders = real_ladders(manifest.models, results.choice)
        self._made = {each.name: each.made for each in manifest.models if each.made}
        self._hardware = cache(lambda name: choose_hardware(name, Cluster(lambda _: None)))
        self._rates = cache(lambda name: self._hardware(name).rates("float32" if name == "cpu" else "bfloat16"))

    def _cost(self, models: Sequence[ModelToMake]) -> str:
        def on(name: str) -> str:
            return duration(sum(model.seconds(self._hardware(name), self._rates(name)) for model in models))

        is_small = max(model.parent_size for model in models) < _LARGEST_ON_A_CPU
        here = f"{on('cpu')} on this machine's cores, or " if is_small else ""
        return f"an estimated {here}{on('h200')} on one H200, not counting the measuring"

    def _making(self, family: str | None, size: int, *, heal_more: bool = False) -> str:
        """Give the cost and the command of making a size, or say why it cannot be made.

        If sizes were already made between the same two models, their settings are reused, so that one check serves all.
        """
        warning = ""
        try:
            smaller, parent = siblings_around(self._ladders, size, family)
            in_gap = [made for made in self._made.values() if (made.role, made.parent) == ("probe", parent.name)]
            earlier = in_gap[-1].settings if in_gap else None
            cut = earlier.cut if earlier else "width"
            if not (earlier and earlier.maker):
                resolved = resolve(parent.locations[-1:])[0]
                check_cut(resolved, size, cut)
                if why := why_no_anchor(resolved, smaller.size or 0, cut):
                    warning = f"This one could be drawn in the figures, but would never count. {why}\n"
        except InputError as error:
            return f"This size cannot be made: {error}"
        tokens = earlier.tokens if earlier else default_tokens(parent.size or 0)
        if heal_more:
            tokens *= _MORE_TOKENS
        tokens = min(MAX_HEALING_TOKENS, tokens)
        flags = ["--make", short_count(size)]
        if len(self._ladders) > 1:
            flags += ["--family", parent.family or ""]
        if earlier:
            flags += making_flags(earlier.model_copy(update={"tokens": tokens}))
        if heal_more:
            flags.append("--check")
        cost = self._cost([ModelToMake(parent.size or 0, size, cut, tokens)])
        return (
            f"{EXPERIMENT_NOTICE}\n{warning}To try it, making {short_count(size)} from {parent.name} takes {cost}:\n"
            f"  {self._command} {shlex.join(flags)}"
        )

    def _adding_published(self, family: str | None, size: float) -> str:
        what = f"a published model of about {SIZE.show(size)}"
        if family:
            what += f" in the {family} family"
        return f"Look for {what}, and add it:\n  {self._command} --add MODEL"

    def _adding(self, candidate: Candidate) -> str:
        """Say how to add a candidate. A command cannot do it where only a Python program has the models or tasks."""
        manifest = self._results.manifest
        has_objects = candidate.in_sweep_file or any(each.has_own_code for each in manifest.tasks)
        if has_objects and not manifest.sweep_file:
            return "  Add it to `models` in the Python code that ran this sweep, and run that again."
        return f"  {self._command} --add {shlex.quote(candidate.name)}"

    def _for_curve(self, advice: probes.CurveAdvice) -> str:
        finding, closest = advice.finding, advice.closest
        line = finding.curve.line
        text = f"Measure about {line.axis.show(advice.at)} next: {advice.why}.\n"
        if self._results.manifest.imported:
            return f"{text}  Evaluate such a model as the others were, and import all the logs again."
        if self._results.manifest.from_bundle:
            return f"{text}  First run the sweep here, as the bundle's README.txt says."
        if line in self._results.arm_lines:
            return f"{text}  Have its runs save a checkpoint there for every seed, and run the sweep again."
        if self._results.manifest.settings.recipe:
            more = "Run the sweep again with a further --model."
            return f"{text}  {more if line.axis is SIZE else f'{self._command} --step {max(1, round(advice.at))}'}"
        if closest:
            at = closest.size if line.axis is SIZE else closest.step or 0
            text += f"  The closest candidate is {closest.name} ({line.axis.show(at)}):\n{self._adding(closest)}"
        elif line.axis is SIZE:
            families = [point.family for point in finding.curve.points]
            text += f"  No candidate fits. {self._adding_published(max(families, key=families.count), advice.at)}"
        else:
            text += "  No candidate fits."
        if items := more_data_text(finding):
            has_more = self._results.manifest.settings.limit
            room = "Raise --limit, as far as the task has items." if has_more else "The sweep has all the task's items."
            if finding.needs_wordings:
                room = "Raise --wordings, or add your own to the files that `selfcorrect prompts` writes."
            text = f"{items} {room}\n  Failing that, m{text.removeprefix('M')}"
        return text

    def _checking(self, checks: Sequence[Check]) -> Iterator[str]:
        """Give the cost and the command of the anchor checks that have not been run."""
        models = []
        for gap in {check.gap.place: check.gap for check in checks if check.outcome == "not_run"}.values():
            settings, wanted = self._made[gap.probes[0]].settings, [self._made[name].size for name in gap.probes]
            for ladder in self._ladders.values():
                if any(model.name == gap.parent for model in ladder):
                    sizes = [model.size or 0 for model in ladder]
                    models += [
                        each for each in models_to_make(sizes, wanted, settings.cut, settings.tokens) if each.purpose
                    ]
        if models:
            yield (
                f"\nThis sweep has made sizes that are not checked. {EXPERIMENT_NOTICE}\nThe check makes up to "
                f"{counted(len(models), 'more model')}, in {self._cost(models)}:\n  {self._command} --check"
            )

    def _overall(self) -> Iterator[str]:
        """Give the one next step that would help most over all curves."""
        results = self._results
        if best := probes.pick(results, with_known=True):
            yield f"Over all curves, the most useful candidate is {best.candidate.name}: {best.why}."
            yield self._adding(best.candidate)
            return
        if wanted := size_to_make(results):
            yield f"Over all curves, the most useful size is {short_count(wanted.size)}: {wanted.why}."
            yield self._adding_published(wanted.family, wanted.size)
            yield self._making(wanted.family, wanted.size)
            return
        yield f"No candidate would help. Any hub id or folder can be added:\n  {self._command} --add MODEL"
        failed = next(filter(probes.has_failed, probes.unsettled(results)), None)
        if failed and not (made := self._made[failed.checks[-1].gap.probes[0]]).settings.maker:
            yield (
                f"The made sizes failed their anchor check, so more of them would not count. {_MORE_TOKENS} times the "
                "healing may fix a near miss: on SmolLM2 it took a fifth off the anchor's extra loss, and the check "
                "still failed. A wide miss needs a better --maker."
            )
            yield self._making(failed.curve.line.family, made.size, heal_more=True)

    def lines(self) -> Iterator[str]:
        results = self._results
        if not results.fits.findings:
            yield "This sweep has no results yet. Run it first."
            return
        if not (unsettled := probes.unsettled(results)):
            what = "effect's verdict" if any(each.curve.is_effect for each in results.fits.findings) else "verdict"
            yield f"Every {what} is settled, so no probe is needed."
            return
        alike: dict[str, list[str]] = {}
        for each in probes.advice(results):
            alike.setdefault(self._for_curve(each), []).append(str(each.finding.curve))
        for text, curves in list(alike.items())[:_MAX_ADVICE_SHOWN]:
            others = f", and {counted(len(curves) - 1, 'other curve')}" if len(curves) > 1 else ""
            yield f"For {curves[0]}{others}:\n  {text}\n"
        if not alike and results.manifest.imported:
            yield "Its curves have too few points to advise from. Evaluate more sizes or steps, and import again."
        if len(alike) > _MAX_ADVICE_SHOWN:
            yield f"`{results.folder.command('threshold', '--json')}` has the next size or step of the other curves.\n"
        if not (results.manifest.imported or results.manifest.from_bundle or results.manifest.settings.recipe):
            yield from self._overall()
            yield from self._checking([check for finding in unsettled for check in finding.checks])
