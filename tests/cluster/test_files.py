import json
import shutil
import subprocess
from importlib.resources import files

import jsonschema
import kubernetes_validate
import pytest
import yaml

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
    assert {"gcc", "g++", "libc6-dev", '".[train]"', "NVIDIA_DRIVER_CAPABILITIES=compute,utility"} <= words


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
