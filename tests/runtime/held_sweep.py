"""The default grid, with workers that stop in the middle of a batch for as long as a file `hold` exists.

That lets a test do its harm at a known moment. With a file `tight`, they run out of memory on large batches.
"""

import os
import time
from functools import partial
from pathlib import Path

import torch

from selfcorrect import Sweep
from selfcorrect.driver.computing import answers as compute
from selfcorrect.runtime import worker
from tests.support.shortcuts import take_shortcuts

FOLDER = Path(os.environ["FAULT_FOLDER"])


class HeldWorker(worker.Worker):
    def load(self, *arguments):
        super().load(*arguments)
        worker._REPORT_SECONDS = 0.02
        self._backend.answer = partial(self._held, self._backend.answer)
        (FOLDER / f"pid-{self._device.shard.rank if self._device.shard else 0}").write_text(str(os.getpid()))

    def _held(self, answer, requests, halvings):
        if (FOLDER / "tight").exists() and len(requests) > 50:
            torch.empty(2**58)
        for outcomes in answer(requests, halvings):
            yield outcomes[:5]
            while len(outcomes) > 5 and (FOLDER / "hold").exists() and not self._follows():
                time.sleep(0.2)
                (FOLDER / "holding").touch()
                yield []
            yield outcomes[5:]

    def _follows(self):
        return self._device.shard and self._device.shard.rank > 0


def open_fleet(*arguments, plain=compute.open_fleet):
    from selfcorrect.runtime import ray_fleet

    ray_fleet.Worker = HeldWorker
    return plain(*arguments)


compute.open_fleet = open_fleet
if size := os.environ.get("FAULT_BATCH_SIZE"):
    compute._BATCH_SIZE["CPU"] = int(size)
take_shortcuts(tracking="MLFLOW_TRACKING_URI" in os.environ)
Sweep(tasks=["winogender", "admissions"]).main()
