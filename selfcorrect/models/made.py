"""made.json, the file that marks a model's folder as cut from a larger model."""

from pathlib import Path

from pydantic import BaseModel

from selfcorrect.common.files import write_atomically
from selfcorrect.common.readers.text import read_json

_NAME, _ENDING = "made.json", " (made)"


def made_family(family: str) -> str:
    return f"{family.removesuffix(_ENDING)}{_ENDING}"


class MadeFrom(BaseModel):
    """How a model was made. `tokens` and the data are None for a user's own maker, which chooses them itself."""

    parent: str
    parent_hashes: list[dict[str, str]]
    family: str | None
    recipe: str
    seed: int
    tokens: int | None
    data: str | None
    data_hash: str | None

    def write(self, folder: Path) -> None:
        write_atomically(folder / _NAME, self.model_dump_json(indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> "MadeFrom | None":
        return read_json(folder / _NAME, cls) if (folder / _NAME).is_file() else None
