"""report.json: what a sweep's report, figures and verdicts were made from, and their checksums."""

from pathlib import Path

from pydantic import BaseModel

from selfcorrect.files import checksum_of, write_atomically

_FILE = "report.json"


class ReportRecord(BaseModel):
    """`at_step` and `sharp_factor` are set where `selfcorrect report` was told to depart from the sweep's own."""

    version: str = ""
    at_step: str | None = None
    sharp_factor: float | None = None
    lead: list[str] = []  # The conclusions that the report opens with.
    checksums: dict[str, str | None] = {}  # By path within the sweep's folder.

    @classmethod
    def read(cls, folder: Path) -> "ReportRecord":
        """One that is missing or damaged matches no report, which is then made again."""
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except (OSError, ValueError):
            return cls()

    def write(self, folder: Path) -> None:
        write_atomically(folder / _FILE, self.model_dump_json(indent=1).encode())

    def describes(self, folder: Path) -> bool:
        return all(checksum_of(folder / name) == checksum for name, checksum in self.checksums.items())
