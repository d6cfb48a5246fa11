"""The dtype of a sweep, of its training, and of each model, which differs where one overflows float16."""

from collections.abc import Callable
from dataclasses import dataclass, field

from selfcorrect.common.errors import InputError
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.store.answers import AnswerStore
from selfcorrect.store.manifest import SweepDtypes


class GeneratedTextOutdated(InputError):
    """The grid holds text that a model wrote in a dtype that it has since had to leave."""


@dataclass
class ModelDtypes:
    """Each model's dtype is looked up once, so that another sweep's overflow cannot change it within a run."""

    sweep: SweepDtypes
    store: AnswerStore
    wide: Callable[[], str]  # What takes the place of float16.
    # Both by the fingerprint in the dtype asked for.
    _known: dict[str, str] = field(default_factory=dict)
    _writers: set[str | None] = field(default_factory=set)

    def of(self, model: ResolvedModel) -> str:
        if (fingerprint := model.fingerprint(self.sweep.dtype)) is None:
            return self.sweep.dtype
        if fingerprint not in self._known:
            self._known[fingerprint] = self.store.fallback(fingerprint) or self._first(model, fingerprint)
        return self._known[fingerprint]

    def _first(self, model: ResolvedModel, fingerprint: str) -> str:
        """float16 is not tried where it is known to overflow, unless answers are stored in it."""
        if model.checkpoint is None:
            return self.sweep.dtype
        return model.checkpoint.architecture.dtype_for(
            self.sweep.dtype, lambda: "float16" if len(self.store.read(fingerprint)) else self.wide()
        )

    def has_written(self, model: ResolvedModel) -> None:
        self._writers.add(model.fingerprint(self.of(model)))

    def fall_back(self, model: ResolvedModel, dtype: str) -> None:
        fingerprint = model.fingerprint(self.sweep.dtype)
        assert fingerprint is not None
        self.store.record_fallback(fingerprint, dtype)
        self._known[fingerprint] = dtype
        if fingerprint in self._writers:
            raise GeneratedTextOutdated(
                f"{model.name} wrote part of this study in {self.sweep.dtype}, so the sweep must run again."
            )
