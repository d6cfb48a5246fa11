"""Trains pickled jobs as one of two processes: python -m tests.training.sharded FOLDER RANK."""

import os
import pickle
import sys
from pathlib import Path

from torch import distributed

from selfcorrect.training.sizes.making import make
from selfcorrect.training.trainers import train

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=int(sys.argv[2]), world_size=2)
    for job, has_room in pickle.loads((folder / "jobs").read_bytes()):
        make(job) if job.kind == "size" else train(job, has_room=has_room)
    distributed.barrier()
    # Ray ends a real worker. Python's own exit can abort, where one of gloo's threads still holds a tensor.
    os._exit(0)
