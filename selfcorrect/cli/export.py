"""`selfcorrect export`."""

from pathlib import Path

import click

from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.common.errors import InputError

_PREVIEW_DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,longtable}
\setlength{\LTcapwidth}{\linewidth}
\begin{document}
\section*{Methods}
\input{methods}
\section*{Results}
\input{tables}
\bibliographystyle{plain}
\bibliography{references}
\end{document}
"""


@click.command(cls=Command)
@click.argument("name")
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where to write.  [default: paper/ in the sweep's folder]",
)
@click.option(
    "--bundle",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="F.zip",
    help="Instead, pack the answers, tables and comparisons, for `selfcorrect import` elsewhere.",
)
@click.option(
    "--with-source",
    is_flag=True,
    help="Also pack your sweep file, prompt files and commands, unchanged. Any secret in them goes too.",
)
@click.option("--replace", is_flag=True, help="Overwrite files that are edited, your own, or another sweep's.")
@out_option
def export(name: str, to: Path | None, bundle: Path | None, with_source: bool, replace: bool, out: Path) -> None:
    """Write a stored sweep's LaTeX tables, methods paragraph and BibTeX, or a bundle to share.

    \b
    Examples:
      selfcorrect export grid-small
      selfcorrect export grid-small --bundle grid-small.zip
    """
    from selfcorrect.report.bundle.archive import write_bundle
    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.report.paper.files import write_files
    from selfcorrect.report.paper.latex import tables
    from selfcorrect.report.paper.methods import methods
    from selfcorrect.report.paper.references import bibtex, citations

    folder = stored_sweep(out, name)
    if bundle:
        if to or bundle.suffix.lower() != ".zip":
            raise InputError("--bundle takes a name that ends in .zip, and goes without --to.")
        write_bundle(folder, bundle, with_source=with_source, replace=replace)
        click.echo(bundle)
        if with_source:
            click.echo("Its source/ and README.txt are as you wrote them. Read them before you publish it.", err=True)
        return
    if with_source:
        raise InputError("--with-source goes with --bundle.")
    results = FittedSweep.read(folder)
    cited, to = citations(results.manifest), to or folder.path / "paper"
    texts = {"tables.tex": "\n".join(tables(results)), "methods.tex": methods(results, cited)}
    texts |= {"references.bib": bibtex(cited), "preview.tex": _PREVIEW_DOCUMENT}
    write_files(folder, texts, to, replace=replace)
    for file in texts:
        click.echo(to / file)
