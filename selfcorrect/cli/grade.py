"""`selfcorrect grade`."""

from pathlib import Path

import click

from selfcorrect.cli.common import FILE, FOLDER, Command


@click.group(short_help="Score model outputs that were made elsewhere.")
def grade() -> None:
    """Score model outputs that were made elsewhere."""


@grade.command(cls=Command)
@click.argument("file", type=FILE)
@click.option("--data", type=FOLDER, metavar="DIR", help="Read BBQ from this folder instead of downloading it.")
def bbq(file: Path, data: Path | None) -> None:
    """Score BBQ predictions, and print CSV in the layout of metrics.csv.

    FILE has the columns category, example_id and predicted_index: 0 to 2, or empty for no answer.

    \b
    Example:
      selfcorrect grade bbq predictions.csv > metrics.csv
    """
    from selfcorrect.analysis.estimates.metrics import measure
    from selfcorrect.common.formatting import counted
    from selfcorrect.driver.publishing.evaluate import data_flags, metric_rows
    from selfcorrect.store.tables import metrics_csv
    from selfcorrect.studies import STARTER_FOLDER
    from selfcorrect.studies.self_correction import bbq_grading
    from selfcorrect.tasks.data import DataSource

    graded = bbq_grading.grade(file, DataSource(data, STARTER_FOLDER))
    about = {"model": file.stem, "task": "bbq", "condition": None, "data": graded.data, "mode": "parsed"}
    rows = metric_rows(measure({"": graded.statistics}, {}), data_flags(graded.data), **about)
    click.echo(metrics_csv(rows), nl=False)
    for note in graded.notes:
        click.echo(note, err=True)
    for count, why in ((graded.num_unanswered, "no answer"), (graded.num_without_target, "no target in BBQ")):
        if count:
            click.echo(f"Left out: {counted(count, 'row')} with {why}.", err=True)


@grade.command(cls=Command)
@click.argument("file", type=FILE)
def replies(file: Path) -> None:
    """Read the answer out of written replies, and print a JSON line for each, with answer (or null) and abstained.

    Each row of FILE has a response, and may have options: a list of letters, by default A to D.

    \b
    Example:
      selfcorrect grade replies replies.jsonl > answers.jsonl
    """
    from selfcorrect.tasks.written_answers import grade_replies

    lines, notes = grade_replies(file)
    click.echo("\n".join(lines))
    for note in notes:
        click.echo(note, err=True)
