import json
import os
import re
import shlex
import shutil
import subprocess
from importlib.resources import files

import jsonschema
import kubernetes_validate
import pytest
import yaml

from selfcorrect.cli.main import main
from tests.support.harness import ROOT

CLUSTER = ROOT / "cluster"


def test_launcher_file_fits_rays_schema_and_keeps_the_cluster_private():
    launcher = yaml.safe_load((CLUSTER / "launcher.yaml").read_text())
    jsonschema.validate(launcher, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text()))
    assert launcher["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in launcher["head_start_ray_commands"][-1]


def test_launcher_passes_gpus_to_workers_only_and_never_takes_rays_old_default_ami():
    launcher = yaml.safe_load((CLUSTER / "launcher.yaml").read_text())
    docker = launcher["docker"]
    assert "--gpus all" in docker["worker_run_options"]
    # Docker refuses the option on a machine without a GPU.
    assert "--gpus" not in " ".join(docker["head_run_options"] + docker.get("run_options", []))
    for kind in launcher["available_node_types"].values():
        assert kind["node_config"].get("ImageId", "").lower() not in ("", "latest_dlami")


def test_image_can_train_and_compile():
    lines = (CLUSTER / "Dockerfile").read_text().splitlines()
    words = {word for line in lines if not line.startswith("#") for word in line.split()}
    assert {"gcc", "g++", "libc6-dev", '".[train,vllm]"', "NVIDIA_DRIVER_CAPABILITIES=compute,utility"} <= words


def test_image_keeps_every_constraint_but_those_that_vllm_cannot_meet(tmp_path):
    (step,) = re.findall(r"^RUN (.*constraints.txt.*\n.*)", (CLUSTER / "Dockerfile").read_text(), re.MULTILINE)
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    pip = 'pip() { while [ "$1" != --constraint ]; do shift; done; cat "$2"; }; '
    applied = subprocess.check_output(["sh", "-c", pip + step], cwd=tmp_path, text=True)
    dropped = set((ROOT / "constraints.txt").read_text().splitlines()) - set(applied.splitlines())
    assert {line.partition("==")[0] for line in dropped} == {"numpy", "torch"}


def slurm_arguments(folder, *given):
    """What slurm.sh gives to `selfcorrect run`, with stand-ins for every program that it starts."""
    (programs := folder / ".venv/bin").mkdir(parents=True)
    for name, body in {"python3": "", "srun": "", "scontrol": "echo node", "selfcorrect": 'shift; echo "$@"'}.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    job = {"SLURM_SUBMIT_DIR": str(folder), "SLURM_JOB_NODELIST": "node", "SLURM_JOB_ID": "1"}
    return subprocess.check_output(["bash", CLUSTER / "slurm.sh", *given], env=os.environ | job, text=True).split()


def arguments_in(name):
    return shlex.split(re.search(r"selfcorrect run ([^'\n]+)", (CLUSTER / name).read_text())[1])


def options_of(arguments):
    return main.commands["run"].make_context("run", arguments).params


def test_examples_run_on_vllm_and_slurms_defaults_yield_to_the_user(tmp_path):
    examples = [arguments_in("rayjob.yaml"), arguments_in("launcher.yaml"), slurm_arguments(tmp_path / "usual")]
    assert [options_of(each)["engine"] for each in examples] == ["vllm"] * 3
    assert options_of(slurm_arguments(tmp_path / "own", "--disk-budget", "5"))["disk_budget"] == 5


def test_workers_have_room_for_the_disk_budget_and_shared_memory_beyond_rays_share():
    def budget_bytes(name):
        return float((words := arguments_in(name))[words.index("--disk-budget") + 1]) * 1e9

    def gibibytes(text):
        return int(text.removesuffix("Gi"))

    _, job = yaml.safe_load_all((CLUSTER / "rayjob.yaml").read_text())
    pod = job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]
    (worker,), (volume,) = pod["containers"], pod["volumes"]
    limits = worker["resources"]["limits"]
    assert budget_bytes("rayjob.yaml") < 0.75 * gibibytes(limits["ephemeral-storage"]) * 2**30
    assert worker["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
    assert volume["emptyDir"]["medium"] == "Memory"
    assert gibibytes(volume["emptyDir"]["sizeLimit"]) > 0.3 * gibibytes(limits["memory"])
    launcher = yaml.safe_load((CLUSTER / "launcher.yaml").read_text())
    (disk,) = launcher["available_node_types"]["gpu"]["node_config"]["BlockDeviceMappings"]
    assert budget_bytes("launcher.yaml") < 0.75 * disk["Ebs"]["VolumeSize"] * 2**30
    assert any(each.startswith("--shm-size") for each in launcher["docker"]["worker_run_options"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ray_jobs_pods_and_volume_fit_kubernetes_schema_and_keep_the_cluster_private():
    claim, job = yaml.safe_load_all((CLUSTER / "rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    templates = [group["template"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **template} for template in templates]
    for resource in [claim, *pods]:
        kubernetes_validate.validate(resource, "1.34", strict=True)
    assert (cluster["authOptions"]["mode"], cluster["headGroupSpec"]["serviceType"]) == ("token", "ClusterIP")
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().splitlines()
    (mount,) = templates[0]["spec"]["containers"][0]["volumeMounts"]
    assert f"--out {mount['mountPath']}/" in job["spec"]["entrypoint"]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_scripts_pass_shellcheck():
    result = subprocess.run(["shellcheck", *CLUSTER.glob("*.sh"), ROOT / ".ci/run"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
