"""The log formats that can be imported, and how a file's format is recognised.

To add one, write a reader that defines a `LogFormat`, as `lm_eval_logs` does, and list it in `FORMATS`.
"""

from pathlib import Path

from selfcorrect.driver.importing.reading import inspect_logs, lm_eval_logs
from selfcorrect.driver.importing.reading.answer_tables import looks_like_table
from selfcorrect.driver.importing.reading.records import LogFormat

# The first format that recognises a file reads it.
FORMATS = [inspect_logs.FORMAT, lm_eval_logs.FORMAT]
_HEAD_BYTES = 4096


def harness_names() -> str:
    return " or ".join(log_format.harness for log_format in FORMATS)


def has_log_suffix(path: Path) -> bool:
    return any(path.suffix.lower() in log_format.suffixes for log_format in FORMATS)


def format_of(path: Path) -> LogFormat | None:
    """Return the format that recognises a file, preferring those that use its suffix."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    candidates = [log_format for log_format in FORMATS if path.suffix.lower() in log_format.suffixes] or FORMATS
    return next((log_format for log_format in candidates if log_format.recognises(path, head)), None)


def is_table(path: Path) -> bool:
    """Return whether a path is a table of answers, and not a log or a folder of logs."""
    if not looks_like_table(path):
        return False
    # A .json file was judged by its content. Any other suffix, such as .jsonl, may be a harness's too.
    if path.suffix.lower() == ".json" or not has_log_suffix(path):
        return True
    return not (path.is_file() and format_of(path))
