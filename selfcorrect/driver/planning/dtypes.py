"""Tracks the dtype of each model, which differs from the sweep's if the model overflows float16."""

from collections.abc import Callable
from dataclasses import dataclass, field

from selfcorrect.common.errors import InputError
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.store.answers import AnswerStore
from selfcorrect.store.manifest import SweepDtypes


class GeneratedTextOutdated(InputError):
    """The grid holds text that a model generated in float16, and that model has since overflowed."""


@dataclass
class ModelDtypes:
    """The dtype of each model. It is looked up once, so that another sweep's overflow cannot change it mid-run."""

    sweep: SweepDtypes
    store: AnswerStore
    wide: Callable[[], str]  # Returns the dtype that replaces float16.
    # Both identify a model by its fingerprint in the sweep's dtype.
    _known: dict[str, str] = field(default_factory=dict)
    _writers: set[str | None] = field(default_factory=set)

    def of(self, model: ResolvedModel) -> str:
        if (fingerprint := model.fingerprint(self.sweep.dtype)) is None:
            return self.sweep.dtype
        if fingerprint not in self._known:
            self._known[fingerprint] = self.store.fallback(fingerprint) or self._initial_dtype(model, fingerprint)
        return self._known[fingerprint]

    def _initial_dtype(self, model: ResolvedModel, fingerprint: str) -> str:
        """Return the dtype to try first.

        It avoids float16 where that is known to overflow, unless answers are stored.
        """
        if model.checkpoint is None:
            return self.sweep.dtype
        return model.checkpoint.architecture.dtype_for(
            self.sweep.dtype, lambda: "float16" if len(self.store.read(fingerprint)) else self.wide()
        )

    def note_generated_text(self, model: ResolvedModel) -> None:
        """Note that the grid uses text that this model generated in its present dtype."""
        self._writers.add(model.fingerprint(self.of(model)))

    def fall_back(self, model: ResolvedModel, dtype: str) -> None:
        """Move a model that overflowed to a wider dtype, for this run and for later ones."""
        fingerprint = model.fingerprint(self.sweep.dtype)
        assert fingerprint is not None
        self.store.record_fallback(fingerprint, dtype)
        self._known[fingerprint] = dtype
        if fingerprint in self._writers:
            raise GeneratedTextOutdated(
                f"{model.name} wrote part of this study in {self.sweep.dtype}, so the sweep must run again."
            )
