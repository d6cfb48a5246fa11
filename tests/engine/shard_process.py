"""One rank of a split model: loads each case in turn, and pickles what it held and answered."""

import pickle
import sys
from datetime import timedelta
from pathlib import Path

import torch

from selfcorrect.engine.builtin.cached_attention import StepAttention
from selfcorrect.engine.builtin.loading import load_engine
from selfcorrect.models.weights.shards import Shard
from tests.support.tiny import answers

folder, rank, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
shard = Shard.join(torch.distributed.FileStore(str(folder / "store"), count), rank, count, timedelta(seconds=120))
cases, requests, rechecks = pickle.loads((folder / "cases").read_bytes())
results, kept = [], {}
for weights, adapter, options in cases:
    engine = load_engine(
        weights, adapter=adapter, shard=shard, kept=kept.setdefault((weights, options["dtype"]), []), **options
    )
    held = [name for name, _ in engine.plain.stage.model.named_parameters()]
    asked = rechecks if options["dtype"] != "float32" else requests
    results.append((held, answers(engine, asked), answers(engine, asked, halvings=7), engine.take_notices()))
# A fast path that fails on one shard alone is switched off on all.
if rank == count - 1:
    StepAttention.__call__ = lambda *_: 1 / 0
engine = load_engine(cases[0][0], dtype="float32", shard=shard)
results.append((engine.switches.states, answers(engine, requests)))
(folder / f"results{rank}").write_bytes(pickle.dumps(results))
torch.distributed.destroy_process_group()
