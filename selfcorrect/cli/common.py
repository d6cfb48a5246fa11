"""Holds what the commands share: the layout of --help, error messages and exit statuses."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from selfcorrect.common.errors import ClusterError, InputError, StorageError
from selfcorrect.report.results import CellsFailedError

if TYPE_CHECKING:
    from selfcorrect.store.sweep_folder import SweepFolder

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
out_option = click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="mlruns",
    show_default=True,
    metavar="DIR",
    help="The folder that holds all sweeps.",
)


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turn an expected error into one message and an exit status, with no traceback."""
    try:
        yield
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
    except CellsFailedError:  # The run has printed which.
        raise SystemExit(1) from None
    except StorageError as error:
        click.echo(f"Error: {error}. Stored results are intact. Fix this, and the same command continues.", err=True)
        raise SystemExit(1) from None
    except ClusterError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        click.echo("\nStopped. The answers so far are stored, and the same command continues.", err=True)
        raise SystemExit(130) from None


class Command(click.Command):
    """A command that groups its options in --help, and reports expected errors without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["context_settings"] = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
        super().__init__(*args, **kwargs)

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the whole first paragraph of the help, which click would cut off at `limit` characters."""
        return " ".join((self.help or "").partition("\n\n")[0].split())

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = defaultdict(list)
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                groups[getattr(param, "group", "Options")].append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def invoke(self, ctx: click.Context) -> Any:
        with plain_failures():
            return super().invoke(ctx)


def stored_sweep(out: Path, name: str) -> "SweepFolder":
    """Return a stored sweep's folder, or raise an `InputError` if it cannot be opened."""
    from selfcorrect.store.root import Root
    from selfcorrect.store.sweep_folder import SweepFolder

    folder = SweepFolder(Root(out), name)
    folder.manifest()
    return folder
