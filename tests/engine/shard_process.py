"""One rank of a split model: loads each case in turn, and pickles what it held and answered."""

import pickle
import sys
from datetime import timedelta
from pathlib import Path

import torch

from selfcorrect.engine.loading import load_engine
from selfcorrect.engine.shards import Shard
from tests.support.tiny import answers

folder, rank, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
shard = Shard.join(torch.distributed.FileStore(str(folder / "store"), count), rank, count, timedelta(seconds=120))
cases, requests = pickle.loads((folder / "cases").read_bytes())
results, kept = [], {}
for weights, adapter in cases:
    engine = load_engine(weights, adapter=adapter, dtype="float32", shard=shard, kept=kept.setdefault(weights, []))
    held = [name for name, _ in engine._pipeline._model.named_parameters()]
    results.append((held, answers(engine, requests), answers(engine, requests, halvings=3)))
(folder / f"results{rank}").write_bytes(pickle.dumps(results))
torch.distributed.destroy_process_group()
