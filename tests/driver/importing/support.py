import json

from tests.support.harness import write_lines


def bring(cli, *words, status=0, name="s"):
    return " ".join(cli("import", *words, "--name", name, "--out", cli.out, status=status).output.split())


def edit(path, change):
    log = json.loads(path.read_text())
    change(log)
    path.write_text(json.dumps(log))


def compared(cli, *names):
    return json.loads(cli("compare", *names, "--json", "--out", cli.out).stdout)


def lm_eval_log(folder, arguments, accuracy=0.5, *, prompt=None, items=20, **config):
    """A log as lm-eval 0.3 writes it, with samples if it has a `prompt`. Each is later than the last."""
    number = len(list(folder.glob("results*"))) + 1
    date = f"2025-01-01T00-00-{number:02}"
    log = {"results": {"t": {"acc": accuracy, "acc_stderr": 0.02}}, "versions": {"t": 0}, "date": number}
    log |= {"config": {"model": "hf", "model_args": arguments, "num_fewshot": 0, **config}}
    if prompt:
        log["n-samples"] = {"t": {"effective": items}}
        rows = [
            {
                "doc_id": item,
                "doc": item,
                "acc": float(item < items * accuracy),
                "arguments": [[f"{prompt} {item}", {}]],
            }
            | {"resps": [["x"]], "filtered_resps": ["x"]}
            for item in range(items)
        ]
        write_lines(folder / f"samples_t_{date}.jsonl", rows)
    return write_lines(folder / f"results_{date}.json", [log])
