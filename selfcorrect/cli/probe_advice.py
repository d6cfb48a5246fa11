"""What `selfcorrect probe` says to do next. Each piece of advice ends in a command."""

import shlex
from collections.abc import Iterator, Sequence
from functools import cache

from selfcorrect.analysis.made_sizes import Check
from selfcorrect.analysis.verdicts.verdict import SIZE
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, duration, short_count
from selfcorrect.common.limits import MAX_HEALING_TOKENS
from selfcorrect.config.options import MakingOptions
from selfcorrect.driver.made_sizes import check_cut, real_ladders, siblings_around, size_to_make, why_no_anchor
from selfcorrect.driver.planning import probes
from selfcorrect.engine.resolve import resolve
from selfcorrect.forecast.hardware import choose_hardware
from selfcorrect.forecast.made_entries import made_entries
from selfcorrect.forecast.making import making_seconds
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.verdicts import more_data_text
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.store.manifest import Candidate, Making
from selfcorrect.training.sizes import Cut, default_tokens

_MAX_ADVICE_SHOWN = 12
_LARGEST_ON_A_CPU = 4e9
_MORE_TOKENS = 4


class ProbeAdviser:
    def __init__(self, results: FittedSweep, command: str) -> None:
        self._results, self._command, manifest = results, command, results.manifest
        self._ladders = real_ladders(manifest.models, manifest.settings.at_step)
        self._made = {each.name: each.made for each in manifest.models if each.made}
        self._hardware = cache(lambda name: choose_hardware(name, Cluster(lambda _: None)))
        self._rates = cache(lambda name: self._hardware(name).rates("float32" if name == "cpu" else "bfloat16"))
        self._making = cache(self._making_text)

    def _cost(self, jobs: Sequence[tuple[int, int, int, Cut]]) -> str:
        def on(name: str) -> str:
            return duration(sum(making_seconds(*job, self._hardware(name), self._rates(name)) for job in jobs))

        is_small = max(parent for parent, *_ in jobs) < _LARGEST_ON_A_CPU
        here = f"{on('cpu')} on this machine's cores, or " if is_small else ""
        return f"about {here}{on('h200')} on one H200 by estimate, measuring aside"

    def _flags(self, made: Making, tokens: int) -> list[str]:
        settings = made.settings
        way = (
            ["--maker", settings.maker] if settings.maker else ["--make-cut", settings.cut] * (settings.cut != "width")
        )
        return [*way, *["--make-text", settings.text or ""] * bool(settings.text), "--make-tokens", str(tokens)]

    def _making_text(self, family: str | None, at: float, times_the_tokens: int = 1, *more_flags: str) -> str:
        """A gap that has made sizes gets more in the same way, so that one check serves all."""
        no_anchor = None
        try:
            smaller, parent = siblings_around(self._ladders, size := round(at), family)
            alike = [each for each in self._made.values() if (each.role, each.parent) == ("probe", parent.name)][-1:]
            cut = alike[0].settings.cut if alike else "width"
            if not (alike and alike[0].settings.maker):
                check_cut(found := resolve(parent.locations[-1:])[0], size, cut)
                no_anchor = why_no_anchor(found, smaller.size or 0, cut)
        except InputError as error:
            return f"It cannot be made: {error} Any hub id or folder can be added:\n  {self._command} --add MODEL"
        tokens = alike[0].settings.tokens if alike else default_tokens(parent.size or 0)
        tokens = min(MAX_HEALING_TOKENS, tokens * times_the_tokens)
        flags = ["--make", short_count(size), *["--family", parent.family or ""] * (len(self._ladders) > 1)]
        flags += [*(self._flags(alike[0], tokens) if alike else []), *more_flags]
        cost = self._cost([(parent.size or 0, size, tokens, cut)])
        warning = f"A made one could be drawn, but would never count. {no_anchor}\n  " if no_anchor else ""
        return f"{warning}Making it from {parent.name} takes {cost}:\n  {self._command} {shlex.join(flags)}"

    def _adding(self, candidate: Candidate) -> str:
        """A command cannot reach the models and tasks that only a Python program has."""
        manifest = self._results.manifest
        has_objects = candidate.in_sweep_file or any(
            each.kind == "custom" or each.has_own_code for each in manifest.tasks
        )
        if has_objects and not manifest.sweep_file:
            return "  Add it to `models` in the Python code that ran this sweep, and run that again."
        return f"  {self._command} --add {shlex.quote(candidate.name)}"

    def _for_one(self, advice: probes.Advice) -> str:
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
        elif line.axis is SIZE and not probes.has_failed(finding):
            families = [point.family for point in finding.curve.points]
            text += f"  No candidate fits. {self._making(max(families, key=families.count), advice.at)}"
        else:
            text += "  No candidate fits."
        if items := more_data_text(finding):
            has_more = self._results.manifest.settings.limit
            room = "Raise --limit, as far as the task has items." if has_more else "This sweep has all of the task's."
            if finding.needs_wordings:
                room = "Raise --wordings, or add your own to the files that `selfcorrect prompts` writes."
            text = f"{items} {room}\n  Failing that, m{text[1:]}"
        return text

    def _checking(self, checks: Sequence[Check]) -> Iterator[str]:
        jobs = []
        for gap in {each.gap.place: each.gap for each in checks if each.outcome == "not_run"}.values():
            settings = self._made[gap.probes[0]].settings
            options = MakingOptions(make_tokens=settings.tokens, make_cut=settings.cut)
            for ladder in (each for each in self._ladders.values() if gap.parent in [model.name for model in each]):
                sizes, wanted = [each.size or 0 for each in ladder], [self._made[name].size for name in gap.probes]
                entries = [each for each in made_entries(None, sizes, wanted, options) if not each.is_on_curve]
                jobs += [
                    (e.cut_from[0], e.model.size or 0, settings.tokens, e.cut_from[1]) for e in entries if e.cut_from
                ]
        if jobs:
            yield (
                f"Made sizes count only after their anchor check. That makes up to {counted(len(jobs), 'more model')}, "
                f"in {self._cost(jobs)}:\n  {self._command} --check\n"
            )

    def _overall(self) -> Iterator[str]:
        results = self._results
        failed = [each for each in probes.unsettled(results) if probes.has_failed(each)]
        if best := probes.pick(results, with_known=True):
            yield f"Over all curves, the most useful candidate is {best.candidate.name}: {best.why}."
            yield self._adding(best.candidate)
        elif wanted := size_to_make(results):
            yield f"Over all curves, the most useful size is {short_count(wanted.size)}: {wanted.why}."
            yield self._making(wanted.family, wanted.size)
        elif failed and not (made := self._made[failed[0].checks[-1].gap.probes[0]]).settings.maker:
            yield "The made sizes failed their anchor check, so more of them would not count."
            yield (
                f"{_MORE_TOKENS} times the healing may mend a near miss: on SmolLM2 it took a fifth off the anchor's "
                "extra loss. A wide one needs a stronger --maker."
            )
            yield self._making(failed[0].curve.line.family, made.size, _MORE_TOKENS, "--check")
        else:
            yield f"No candidate would help. Any hub id or folder can be added:\n  {self._command} --add MODEL"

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
            alike.setdefault(self._for_one(each), []).append(str(each.finding.curve))
        for text, curves in list(alike.items())[:_MAX_ADVICE_SHOWN]:
            others = f", and {counted(len(curves) - 1, 'other curve')}" if len(curves) > 1 else ""
            yield f"For {curves[0]}{others}:\n  {text}\n"
        if not alike and results.manifest.imported:
            yield "Its curves have too few points to advise from. Evaluate more sizes or steps, and import again."
        if len(alike) > _MAX_ADVICE_SHOWN:
            yield f"`{results.folder.command('threshold', '--json')}` has the next size or step of the other curves.\n"
        if not (results.manifest.imported or results.manifest.from_bundle):
            yield from self._checking([one for each in unsettled for one in each.checks if one.outcome != "failed"])
            yield from () if results.manifest.settings.recipe else self._overall()
