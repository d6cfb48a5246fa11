"""The resources that one call of the driver holds."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import printable
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.config.options import MachineOptions, OutputOptions
from selfcorrect.driver.terminal import make_console
from selfcorrect.runtime.cluster import Cluster, permanent_working_folder
from selfcorrect.store.answers import AnswerStore
from selfcorrect.store.manifest import Usage
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.training.recipes import Recipe, TrainingRecipe


class RunContext(ExitStack):
    """Holds the sweep's folder, the answer store, the cluster and the terminal, and releases them on exit."""

    def __init__(self, output: OutputOptions, machine: MachineOptions, *, dry_run: bool = False) -> None:
        super().__init__()
        self.dry_run, self.console = dry_run, make_console(quiet=output.quiet)
        self.home = Path.cwd() if output.out.is_absolute() else permanent_working_folder()
        self.machine = machine
        if machine.vllm_python and os.sep in machine.vllm_python:
            # Workers run in other folders. Symlinks are not resolved, since a virtual environment's Python is one.
            self.machine = replace(machine, vllm_python=str(self.home / Path(machine.vllm_python).expanduser()))
        self.root = Root(self.home / output.out)
        self.root.identifier()  # Refuses a root in a newer format.
        gpu_bytes = int(machine.gpu_memory * 1e9) if machine.gpu_memory else None
        self.cluster = Cluster(self.say, gpu_bytes, min_cpus=machine.shards or 1)
        self.callback(self.cluster.close)
        self.store = AnswerStore(self.root.answers, self.say)
        self.usage, self.timeouts = Usage(), Timeouts(machine.stall_seconds, self.say)
        self.said: list[str] = []

    def say(self, text: str) -> None:
        self.said.append(text)
        self.console.print(printable(text))

    def say_once(self, text: str) -> None:
        """Print a line unless it was printed before. Planning uses this, since a sweep may be planned several times."""
        if text not in self.said:
            self.say(text)

    def open(self, name: str, *, must_exist: bool = False) -> None:
        """Set `folder` to the named sweep and, unless this is a dry run, lock it for writing."""
        self.folder = SweepFolder(self.root, name)
        self.folder.refuse_newer_format()
        if self.folder.is_imported:
            raise InputError(
                f"{name} was imported, and models that are measured here would not be comparable with it. To add one, "
                "evaluate it where the others were, and import again. For a new sweep, give another --name."
            )
        if must_exist:
            self.folder.manifest()
        if not self.dry_run:
            self.enter_context(self.root.writing(name))

    def reserve_cpus_for(self, recipe: Recipe | None) -> None:
        """If the run starts its own Ray, have that offer at least one core for each device of a training job."""
        if isinstance(recipe, TrainingRecipe):
            self.cluster.min_cpus = max(self.cluster.min_cpus, recipe.train_devices)

    @property
    def owner(self) -> str:
        """An id that tells this sweep from all others on the same cluster."""
        return digest(self.root.identifier(), self.folder.name)
