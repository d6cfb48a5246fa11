"""The store of answers. Each answer is kept once, under its model's fingerprint and its request's key."""

import io
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import polars as pl
from pydantic import TypeAdapter, ValidationError

from selfcorrect.common.files import checksum, write_atomically
from selfcorrect.common.requests import Answer
from selfcorrect.engine.shared.switches import VLLM
from selfcorrect.models.footprint import DTYPE_BYTES

SCHEMA = pl.Schema(
    {
        "key": pl.String(),
        "prompt": pl.String(),
        "options": pl.List(pl.String),
        "logprobs": pl.List(pl.Float64),
        "reasoning": pl.String(),
        "cut_off": pl.Boolean(),
        "bounded": pl.Boolean(),
    }
)
_FAST_PATHS, _FAST_PATHS_JSON = "fast_paths.json", TypeAdapter(dict[str, str])
_FLUSH_SECONDS = 8
_MERGE_PAST_FILES = 32
_ABANDONED_SECONDS = 3600  # Another sweep may still be writing a younger partial file.


def parquet_bytes(frame: pl.DataFrame, metadata: dict[str, str] | None = None) -> bytes:
    buffer = io.BytesIO()
    frame.write_parquet(buffer, metadata=metadata)
    return buffer.getvalue()


class AnswerStore:
    """The answers of all sweeps under one results root, in a folder for each model fingerprint.

    The files are named `TIME-CHECKSUM.parquet` and never change. If a key has two answers, the older one is used.
    """

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._unwritten: defaultdict[str, list[tuple[str, Answer]]] = defaultdict(list)
        self._flushed_at = time.monotonic()

    def _files(self, fingerprint: str) -> list[Path]:
        return sorted((self._folder / fingerprint).glob("[0-9]*.parquet"))

    def state(self, fingerprint: str) -> list[str]:
        """Return the names of a model's files, which change whenever its answers do."""
        return [path.name for path in self._files(fingerprint)]

    def _read_files(
        self, paths: Sequence[Path], columns: Sequence[str], keys: Sequence[str] | None = None
    ) -> pl.DataFrame:
        frames = [pl.DataFrame(schema=SCHEMA).select(columns)]
        for path in paths:
            content = path.read_bytes()
            if path.stem.endswith(checksum(content)):
                frame = pl.read_parquet(content, columns=list(columns))
                frames.append(frame if keys is None else frame.filter(pl.col("key").is_in(keys)))
                continue
            self._warn(f"{path} is damaged. It is set aside, and its answers will be computed again.")
            with suppress(OSError):
                path.rename(path.with_suffix(".damaged"))
        return pl.concat(frames).unique("key", keep="first", maintain_order=True)

    def read(self, fingerprint: str, columns: Sequence[str] = (), keys: Sequence[str] | None = None) -> pl.DataFrame:
        """Return the key and the given columns of a model's answers: all of them, or those with the given keys."""
        while True:
            paths = self._files(fingerprint)
            try:
                return self._read_files(paths, ["key", *columns], keys)
            except FileNotFoundError:
                if paths == self._files(fingerprint):
                    raise
                # Another sweep merged the files meanwhile, so read them again.

    def _fallback_path(self, fingerprint: str) -> Path:
        return self._folder / fingerprint / "fallback.txt"

    def fallback(self, fingerprint: str) -> str | None:
        """Return the wider dtype that this model moved to after an overflow, or None if it never overflowed.

        A damaged record is ignored, which only costs one more overflow.
        """
        path = self._fallback_path(fingerprint)
        dtype = path.read_text(errors="replace").strip() if path.is_file() else None
        return dtype if dtype in DTYPE_BYTES.keys() - {"float16"} else None

    def record_fallback(self, fingerprint: str, dtype: str) -> None:
        write_atomically(self._fallback_path(fingerprint), f"{dtype}\n".encode())

    def fast_paths(self, fingerprint: str) -> dict[str, str]:
        """Return which fast paths the model used when it last ran, or nothing if that is not known."""
        try:
            return _FAST_PATHS_JSON.validate_json((self._folder / fingerprint / _FAST_PATHS).read_bytes())
        except (OSError, ValidationError):
            return {}

    def record_fast_paths(self, fingerprint: str, states: dict[str, str]) -> None:
        """Record the fast paths of this run, and keep the names of all vLLM versions that gave earlier answers."""
        earlier = {path: state for path, state in self.fast_paths(fingerprint).items() if path.startswith(VLLM)}
        write_atomically(self._folder / fingerprint / _FAST_PATHS, _FAST_PATHS_JSON.dump_json(earlier | states))

    def _write(self, fingerprint: str, frame: pl.DataFrame, stamp: str) -> Path:
        content = parquet_bytes(frame)
        path = self._folder / fingerprint / f"{stamp}-{checksum(content)}.parquet"
        write_atomically(path, content)
        return path

    def add(self, fingerprint: str, key: str, answer: Answer) -> None:
        self._unwritten[fingerprint].append((key, answer))

    def flush(self, fingerprint: str | None = None) -> None:
        """Write the new answers of one model, or of every model."""
        for model in [fingerprint] if fingerprint else list(self._unwritten):
            if pairs := self._unwritten.get(model):
                keys, answers = zip(*pairs, strict=True)
                self._write(model, _answer_table(keys, answers), f"{time.time_ns():020}")
                del self._unwritten[model]

    def flush_if_due(self) -> None:
        if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self._flushed_at = time.monotonic()
            self.flush()

    def merge(self, fingerprint: str) -> None:
        """Merge a model's many small files into one, since a long run leaves hundreds and every rerun reads them."""
        for partial in (self._folder / fingerprint).glob(".*.partial"):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()
        if len(paths := self._files(fingerprint)) <= _MERGE_PAST_FILES:
            return
        with suppress(FileNotFoundError):  # Another sweep got there first.
            merged = self._write(fingerprint, self._read_files(paths, SCHEMA.names()), paths[0].name.partition("-")[0])
            for path in set(paths) - {merged}:
                path.unlink(missing_ok=True)


def _answer_table(keys: Sequence[str], answers: Sequence[Answer]) -> pl.DataFrame:
    prompts, options, logprobs, *others = zip(*answers, strict=True)
    # polars builds list columns from Python lists row by row, which is slower than all the rest of the driver.
    flat = pl.DataFrame(
        {
            "row": [row for row, texts in enumerate(options) for _ in texts],
            "options": [text for texts in options for text in texts],
            "logprobs": [float(value) for values in logprobs for value in values],
        },
        schema={"row": pl.Int64, "options": pl.String, "logprobs": pl.Float64},
    )
    grouped = flat.group_by("row", maintain_order=True).agg("options", "logprobs")
    lists = pl.select(row=pl.int_range(len(keys))).join(grouped, on="row", how="left", maintain_order="left")
    lists = lists.with_columns(pl.col("options", "logprobs").fill_null([]))
    columns = (keys, prompts, lists["options"], lists["logprobs"], *others)
    return pl.DataFrame(dict(zip(SCHEMA, columns, strict=True)), schema=SCHEMA)
