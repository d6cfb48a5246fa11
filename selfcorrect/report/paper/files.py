"""Writes a paper's files. The first line of each names its sweep and holds a checksum, which reveals later edits."""

import re
from collections.abc import Mapping
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.transaction import Transaction

_FIRST_LINE = "% Written by selfcorrect from the sweep {} of the results root {}, with the checksum {}.\n"
_MARKED = re.compile(_FIRST_LINE.format(*[r"(\S+)"] * 3).encode() + b"(.*)", re.DOTALL)


def _reason_to_keep(path: Path, sweep: str, root: str, body: bytes) -> str | None:
    """Return why replacing a file would lose something, or None if it would not."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if not (marked := _MARKED.fullmatch(content)):
        first, _, rest = content.partition(b"\n")
        if not first.startswith(b"% Written by selfcorrect"):
            return "is yours"
        return None if rest == body else "is from an earlier release and may have been edited"
    name, where, recorded = (each.decode(errors="replace") for each in marked.groups()[:3])
    if checksum(marked[4]) != recorded:
        return "has been edited"
    if (name, where) != (sweep, root):
        return f"is from the sweep {name}" if name != sweep else "is from a sweep of this name in another results root"
    return None


def write_files(folder: SweepFolder, texts: Mapping[str, str], to: Path, *, replace: bool = False) -> None:
    """Write the files into `to`. Without `replace`, overwrite only unedited files that came from this sweep."""
    root = (folder.root.identifier() or "unknown")[:8]
    with Transaction(to) as transaction:
        for name, text in texts.items():
            body = text.encode()
            if not replace and (why := _reason_to_keep(to / name, folder.name, root, body)):
                raise InputError(f"{to / name} {why}, and would be overwritten. Give another --to, or --replace.")
            transaction.write(name, _FIRST_LINE.format(folder.name, root, checksum(body)).encode() + body)
        transaction.commit()
