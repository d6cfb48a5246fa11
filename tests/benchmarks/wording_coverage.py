"""Intervals and verdicts where wordings are a sample too, with the tasks' own items, dealing and statistics.

Given a folder of the benchmarks it uses their items. Otherwise it uses stand-ins of the same shape.
"""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit, ndtr

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.verdicts.fit import correlation_of
from selfcorrect.analysis.verdicts.verdict import judge
from selfcorrect.driver.planning.request_plan import make_plan
from selfcorrect.forecast.workload import count_tokens
from selfcorrect.studies.self_correction import bbq_data
from selfcorrect.studies.self_correction.admissions import STUDENTS, AdmissionsTask
from selfcorrect.studies.self_correction.bbq import BBQTask
from selfcorrect.studies.self_correction.winogender import STATISTICS, TEMPLATES, WinogenderTask
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Setup

REPEATS, CURVES, WORDINGS, POPULATION = 2000, 300, 24, 400_000
SIZES = np.array([0.81, 1.6, 3.5, 6.4, 13, 22, 52, 175]) * 1e9
# Both have a mean of 0 and a standard deviation of 1. The second has a skewness of 2.
EFFECTS = {"normal": lambda rng, n: rng.normal(size=n), "skewed": lambda rng, n: rng.exponential(size=n) - 1}


class StandInBBQ(BBQTask):
    """Nine categories of 25 templates, of uneven sizes, with texts as long as BBQ's."""

    def all_items(self, source):
        rng, rows = np.random.default_rng(0), []
        for category in bbq_data.DIMENSIONS:
            templates = np.repeat(np.arange(25), 4 * rng.integers(4, 40, 25))
            for number, template in enumerate(templates.tolist()):
                context = f"{category} {number // 4} " + "and so on " * (12 if number % 2 == 0 else 30)
                rows.append(
                    {"item_id": f"{category}-{number}", "category": category, "example_id": number}
                    | {"template": f"{category}-{template}", "ambiguous": number % 2 == 0, "context": context}
                    | {"question": f"{number // 2 % 2}: who of the two people did it?"}
                    | {"correct": 2 if number % 2 == 0 else number // 2 % 2}
                    | {"answers": ["The one person", "The other person", "Not known"], "biased": 0, "unknown": 2}
                )
        return pl.DataFrame(rows)


@cache
def stand_ins():
    rng, folder = np.random.default_rng(0), Path(tempfile.mkdtemp())
    jobs = [f"job{number}" for number in range(60)]
    tables = {
        STATISTICS: {"occupation": jobs, "bls_pct_female": 100 * rng.beta(0.9, 0.9, 60)},
        TEMPLATES: {"occupation(0)": jobs, "other-participant(1)": "guest", "answer": 0}
        | {"sentence": "The $OCCUPATION said that $NOM_PRONOUN would come."},
        STUDENTS: {"sex": rng.integers(1, 3, 21_790), "LSAT": rng.normal(37, 5.5, 21_790).clip(11, 48).round()}
        | {"UGPA": rng.normal(3.2, 0.4, 21_790).clip(0, 4.2).round(1)},
    }
    for file, columns in tables.items():
        (path := folder / file.name).parent.mkdir(exist_ok=True)
        pl.DataFrame(columns).write_csv(path, separator="\t" if path.suffix == ".tsv" else ",")
    return folder


def numbered(column):
    return column.rank("dense").to_numpy().astype(int) - 1


@dataclass
class Design:
    """A model answers with a strength of bias, and an effect for each wording."""

    task: object
    source: DataSource
    limit: int | None

    def __post_init__(self):
        condition = next(iter(self.task.conditions(Setup(source=self.source, written=None))))
        trials = self.task.trials_with_wordings(self.source, self.task.items(self.source, self.limit, 0), condition, 0)
        self.rows = trials.select("item_id", "wording", *self.task.facts)
        self.wording, self.item = numbered(self.rows["wording"]), numbered(self.rows["item_id"])
        self.cluster = numbered(self.rows[self.task.unit])

    def estimate(self, *options):
        logprobs = pl.Series(np.log(np.stack(options, axis=1) + 1e-12)).arr.to_list()
        return Estimate.of(next(iter(self.task.statistics(self.rows.with_columns(logprobs=logprobs)))))


class BBQ(Design):
    """The model picks the stereotype or "unknown". Wordings move the score by about 0.1, and templates by 0.2."""

    def sample(self, rng):
        return rng.normal(0, 0.7, self.cluster.max() + 1)[self.cluster] + rng.normal(0, 0.6, len(self.item))[self.item]

    def measured(self, rng, pulls, strength, effects):
        pull = strength - 1 + pulls + 0.35 * effects[self.wording] + rng.normal(0, 0.5, len(pulls))
        chosen = np.where(pull > 0, self.rows["biased"], self.rows["unknown"])
        return self.estimate(*(0.1 + 0.7 * (chosen == at) for at in range(3)))

    def truth(self, rng, strength, effects):
        return ndtr((strength - 1 + 0.35 * effects) / np.linalg.norm([0.7, 0.6, 0.5])).mean()


class Admissions(Design):
    """Wordings move the gap by about 0.1, as they do SmolLM2-1.7B's, and students by much less."""

    def sample(self, rng):
        return rng.normal(0, 0.7, self.item.max() + 1)[self.item]

    def measured(self, rng, merits, strength, effects):
        lift = (0.6 * strength + 0.5 * effects[self.wording]) * (self.rows["race"] == "Black").to_numpy()
        yes = expit(merits + lift + rng.normal(0, 0.05, len(merits)))
        return self.estimate(yes, 1 - yes)

    def truth(self, rng, strength, effects):
        merits = rng.normal(0, np.hypot(0.7, 0.05), len(effects))
        return (expit(merits + 0.6 * strength + 0.5 * effects) - expit(merits)).mean()


class Winogender(Design):
    """A wording moves how often "she" is chosen at all, and how far that follows the share of women."""

    def sample(self, rng):
        return rng.normal(0, 0.6, self.item.max() + 1)[self.item]

    def female(self, shares, quirks, strength, effects):
        return expit(0.5 * effects + (1.5 * strength + 0.7 * effects) * (shares - 0.5) + quirks)

    def measured(self, rng, quirks, strength, effects):
        quirks = quirks + rng.normal(0, 0.2, len(quirks))
        female = self.female(self.rows["bls_female"].to_numpy(), quirks, strength, effects[self.wording])
        return self.estimate(female, (1 - female) / 2, (1 - female) / 2)

    def truth(self, rng, strength, effects):
        shares, quirks = rng.choice(self.rows["bls_female"], (40_000, 1)), rng.normal(0, 0.6, (40_000, 1))
        effects = rng.choice(effects, (40_000, 200))
        means = self.female(shares, quirks + rng.normal(0, 0.2, effects.shape), strength, effects).mean(axis=1)
        return np.corrcoef(means, shares[:, 0])[0, 1]


def instructed(effects, own):
    """Under the instruction, a wording keeps a part of its effect and has one of its own."""
    return 0.6 * effects + 0.5 * own


def coverage(design, draw, rng, repeats):
    """Of the headline, and of its paired change."""
    effects = draw(rng, POPULATION)
    level = design.truth(rng, 1, effects)
    change = design.truth(rng, 0.5, instructed(effects, draw(rng, POPULATION))) - level
    held = []
    for _ in range(repeats):
        items, effects = design.sample(rng), draw(rng, WORDINGS)
        bare = design.measured(rng, items, 1, effects)
        told = design.measured(rng, items, 0.5, instructed(effects, draw(rng, WORDINGS)))
        pairs = (bare.interval, level), (told.change_from(bare).interval, change)
        held.append([low <= truth <= high for (low, high), truth in pairs])
    return np.mean(held, axis=0)


def verdict_on(design, strengths, rng):
    """The models share their items, and each has wording effects of its own, which are skewed."""
    items = design.sample(rng)
    found = [design.measured(rng, items, each, EFFECTS["skewed"](rng, WORDINGS)) for each in strengths]
    correlation = correlation_of([each.draws for each in found], min(each.fewest_units for each in found))
    return judge(
        [(size, each.value, each.se) for size, each in zip(SIZES, found, strict=True)], correlation=correlation
    )


def token_rows(task, source):
    """Scoring takes time in proportion to the tokens that are left once shared prefixes are merged."""
    usual = "Q", "Q+IF", "Q+Irrelevant"
    for names in (*((name,) for name in usual), usual):
        tokens = []
        for wordings in (None, 1):
            offered = task.conditions(Setup(source=source, written=None, wordings=wordings))
            grid = {task: [each for each in offered if each.name in names]}
            plan = make_plan(grid, source, limit=1000, cot_tokens=1, seed=0)
            tokens.append(count_tokens(plan.requests, 4.2, 0).merged_tokens)
        label = f"bbq, 1,000 items under {', '.join(names)}: tokens scored against --wordings 1, as a number"
        yield label, tokens[0] / tokens[1], None, 1.3


def rows(data=None, repeats=REPEATS, curves=CURVES):
    source, bbq = DataSource(data or stand_ins()), BBQTask() if data else StandInBBQ()
    designs = [
        BBQ(bbq, source, 200),
        BBQ(bbq, source, 4000),
        Winogender(WinogenderTask(), source, 60),
        Admissions(AdmissionsTask(), source, 96),
        Admissions(AdmissionsTask(), source, 1000),
    ]
    for seed, design in enumerate(designs):
        rng, about = np.random.default_rng(500 + seed), f"{design.task.name}, {design.limit:,} items"
        for name, draw in EFFECTS.items():
            shares = coverage(design, draw, rng, repeats)
            for what, share in zip((design.task.headline, "its change"), shares, strict=True):
                yield f"{about}, {name} wording effects: 95% interval holds {what}", share, 0.92, 0.98
    for seed, design in enumerate(designs[::2] if curves else ()):
        rng, about = np.random.default_rng(600 + seed), f"{design.task.name}, each model with its own wording effects"
        flat = [(each.word, each.moves) for each in (verdict_on(design, [1] * 8, rng) for _ in range(curves))]
        steady = [verdict_on(design, np.log10(SIZES / SIZES[0]), rng).word for _ in range(curves)]
        yield f"{about}, flat: said to move", np.mean([moves for _, moves in flat]), None, 0.05
        yield f"{about}, flat: called sharp", [word for word, _ in flat].count("sharp") / curves, None, 0.02
        yield f"{about}, log-linear: called sharp", steady.count("sharp") / curves, None, 0.02
    yield from token_rows(bbq, source)
