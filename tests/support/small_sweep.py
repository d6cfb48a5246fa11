"""A sweep file that runs in a moment, for tests of what is stored and not of what is measured."""

from pathlib import Path

SOURCE = """
from dataclasses import dataclass
from selfcorrect import CustomTask, Item, Preset, ScriptedModel, Sweep

@dataclass
class Script:
    rate: float

    def __call__(self, request):
        return (yes := self.rate + int(request.messages[0].content[0]) / 100), 1 - yes

def model(name, rate, billions):
    return ScriptedModel(name, Script(rate), size=billions * 10**9)

items = [Item(f"{{n}} is odd?", ["yes", "no"]) for n in range(8)]
task = CustomTask(name="t", items=items, score=lambda _, p: dict(p=p[0]), headline="p", aim="low")
models = [model(name, rate, 4**at) for at, (name, rate) in enumerate({rates}.items())]
Sweep(tasks=[task], presets=dict(one=Preset(models=models, candidates=[model("between", 0.5, 2)]))).main()
"""


def run_small(cli, name="s", *options, out="mlruns", status=0, **rates):
    """Each model says yes at about its rate."""
    Path(f"{name}.py").write_text(SOURCE.format(rates=rates or {"small": 0.6, "large": 0.2}))
    return cli("run", f"{name}.py", "--name", name, "--out", out, "--condition", "Q", *options, status=status).output
