"""`selfcorrect export`."""

from pathlib import Path

import click

from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.errors import InputError
from selfcorrect.files import write_atomically
from selfcorrect.results import read_fitted

_WHOLE = r"""\documentclass{article}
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
    help="Instead, pack the answers, the manifest and the sweep file, for `selfcorrect import` elsewhere.",
)
@out_option
def export(name: str, to: Path | None, bundle: Path | None, out: Path) -> None:
    """Write a stored sweep's LaTeX tables, methods paragraph and BibTeX, or a bundle to share.

    \b
    Examples:
      selfcorrect export grid-small
      selfcorrect export grid-small --bundle grid-small.zip
    """
    from selfcorrect.paper.bundle import write_bundle
    from selfcorrect.paper.latex import tables
    from selfcorrect.paper.methods import methods
    from selfcorrect.paper.references import bibtex, citations

    folder = stored_sweep(out, name)
    if bundle:
        if to or bundle.suffix.lower() != ".zip":
            raise InputError("--bundle takes a name that ends in .zip, and goes without --to.")
        write_bundle(folder, bundle)
        click.echo(bundle)
        click.echo("Paths and tokens of the usual forms are removed. Read its source/ before you publish it.", err=True)
        return
    results = read_fitted(folder)
    cited, to = citations(results.manifest), to or folder.path / "paper"
    texts = {"tables.tex": "\n".join(tables(results)), "methods.tex": methods(results, cited)}
    texts |= {"references.bib": bibtex(cited), "preview.tex": _WHOLE}
    mark = (
        f"% Written by selfcorrect from the sweep {name}. The next export replaces it, unless this line is removed.\n"
    )
    for path in (to / file for file in texts):
        if path.exists() and not path.read_bytes().startswith(mark[:24].encode()):
            raise InputError(f"{path} is yours, and would be overwritten. Move it, or give another --to.")
    for file, text in texts.items():
        write_atomically(to / file, (mark + text).encode())
        click.echo(to / file)
