"""Chooses the engine for a sweep's checkpoints. They all get the same one, so that no contrast spans two engines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.driver.context import RunContext
from selfcorrect.engine.builtin.source import Builtin
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.engine.vllm.process import HOW_TO_GET, Installation, find_vllm
from selfcorrect.engine.vllm.source import Vllm
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.footprint import DTYPE_BYTES
from selfcorrect.runtime.placement import Devices
from selfcorrect.store.manifest import SweepEngine


@dataclass
class EngineChoice:
    """Decides between vLLM and the built-in engine, and moves models onto the chosen one.

    `models` is called only if the choice depends on them. `trains_adapters` says that the sweep trains LoRA adapters.
    """

    context: RunContext
    asked: SweepEngine | None
    dtype: str
    models: Callable[[], Sequence[ResolvedModel]]
    trains_adapters: bool = False

    @cached_property
    def _installation(self) -> Installation | str:
        """The vLLM that the nodes have, or the reason why they have none that can be used."""
        cluster = self.context.cluster
        found = cluster.ask_each_machine(find_vllm, self.context.machine.vllm_python)
        if lacking := next((each for each in found if isinstance(each, str)), None):
            return lacking
        first, *others = (each for each in found if isinstance(each, Installation))
        if other := next((each for each in others if each.version != first.version), None):
            return f"the nodes have different versions of vLLM, {first.version} and {other.version}"
        if first.device != ("cuda" if cluster.has_gpus else "cpu") and not cluster.is_imagined:
            return f"this build of vLLM {first.version} does not run on {'GPUs' if cluster.has_gpus else 'CPUs'}"
        return first

    def _unknown_to_vllm(self, checkpoint: Checkpoint) -> str | None:
        installation = self._installation
        return None if isinstance(installation, str) else installation.why_unsupported(checkpoint.architecture.classes)

    def _too_large_for_a_node(self, source: Vllm) -> str | None:
        if not self.context.cluster.has_gpus:
            return None
        devices, asked = Devices.of(self.context.cluster.known_machines), self.context.machine.shards
        try:
            devices.shards_for(source.footprint, DTYPE_BYTES[self.dtype], devices.on_one_node, asked)
        except ModelError:
            return "vLLM cannot split it as needed over the GPUs of one node"
        return None

    def _obstacle(self, checkpoint: Checkpoint) -> str | None:
        """Return why vLLM cannot run this checkpoint, or the adapters to be trained on it, without asking vLLM."""
        if self.trains_adapters and checkpoint.architecture.is_multimodal:
            return "vLLM would ignore the adapters that are trained on its text model"
        is_float32 = self.dtype == "float32" and not checkpoint.architecture.quantisation
        if (self.trains_adapters or checkpoint.adapter) and is_float32 and self.context.cluster.has_gpus:
            return "on GPUs, vLLM takes adapters only in 16 bits"
        return Vllm(checkpoint).obstacle()

    def _why_not_vllm(self, named: dict[str, Checkpoint]) -> str | None:
        if isinstance(self._installation, str):
            return self._installation
        for name, checkpoint in named.items():
            why = self._obstacle(checkpoint) or self._unknown_to_vllm(checkpoint)
            why = why or self._too_large_for_a_node(Vllm(checkpoint))
            if why:
                return f"for {name}, {why}"
        return None

    @cached_property
    def name(self) -> SweepEngine:
        if self.asked:
            return self.asked
        models = self.models()
        named = {model.name: model.checkpoint for model in models if model.checkpoint}
        are_stated = any(not (model.source or model.problem) for model in models)  # A forecast has only their sizes.
        is_quantised = any(each.architecture.quantisation for each in named.values())
        if not (named or are_stated) or not (is_quantised or self.context.cluster.has_gpus):
            return "builtin"
        if why := self._why_not_vllm(named):
            self.context.say(f"The engine is the built-in one, since {why}. See --engine.")
            return "builtin"
        why = "a model is quantised" if is_quantised else "there are GPUs"
        self.context.say(f"The engine is vLLM, since {why} and vLLM can run every model. See --engine.")
        return "vllm"

    @cached_property
    def _needs_installation(self) -> bool:
        """Whether vLLM must be present now. A dry run needs none, nor does a stored sweep that lacks no answers."""
        stored = self.context.folder.dtypes()
        return not self.context.dry_run and not (stored and stored.engine == self.name)

    def require(self) -> None:
        """Raise an error if the chosen engine is missing. Call it before anything is downloaded or trained."""
        if self.name == "vllm" and isinstance(self._installation, str):
            raise InputError(f"this sweep runs on vLLM, and {self._installation}. {HOW_TO_GET}.")

    def put_on(self, model: ResolvedModel) -> ResolvedModel:
        """Return the model on the sweep's engine. If that cannot run it, the model is returned with a problem."""
        if (checkpoint := model.checkpoint) is None:
            return model
        if self.name == "builtin":
            problem = (builtin := Builtin(checkpoint)).obstacle()
            return replace(model, source=None if problem else builtin, problem=problem)
        problem = self._obstacle(checkpoint)
        if self._needs_installation:
            self.require()
            problem = problem or self._unknown_to_vllm(checkpoint)
        if problem:
            return replace(model, source=None, problem=f"{problem}. Give --engine builtin")
        return replace(model, source=Vllm(checkpoint, self.context.machine.vllm_python))
