"""report.json: what a sweep's report, figures and verdicts were made from, and their checksums."""

from pydantic import BaseModel


class ReportRecord(BaseModel):
    """`at_step` and `sharp_factor` are the last that a user gave. They hold until others are given."""

    version: str = ""
    at_step: str | None = None
    sharp_factor: float | None = None
    lead: list[str] = []  # The conclusions that the report opens with.
    checksums: dict[str, str | None] = {}  # By path within the sweep's folder.
