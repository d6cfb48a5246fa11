#!/usr/bin/env bash
# A sweep on Slurm. From the repository root, on a file system that the nodes share, after `make run`:
#   sbatch cluster/slurm.sh --preset olmo2
# Arguments go to `selfcorrect run`, and override the two defaults at the end of this file.
# Results land in mlruns/, so a requeued job continues.
#
# Models run on vLLM. Install it with `.venv/bin/pip install --editable ".[vllm]"`, which also changes torch and numpy,
# or keep it in an environment of its own and give `--vllm-python PATH`.
#
# Weights go to your home folder unless HF_HOME names another. The budget of 600 GB holds four 32B checkpoints and the
# next four. Under a smaller quota, set HF_HOME to scratch storage or give a lower --disk-budget.
#SBATCH --job-name=selfcorrect
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60
set -euo pipefail

cd "$SLURM_SUBMIT_DIR"
PATH="$PWD/.venv/bin:$PATH"
# The token lives only in this job's environment: not in a file, and not on a command line.
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT

start() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" ray start --block "${@:2}" &
}

await_nodes() {
    local count='import sys, ray; ray.init(); sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]))'
    for _ in {1..30}; do
        RAY_ADDRESS=$address timeout 60 python3 -c "$count" "$1" >/dev/null 2>&1 && return
        sleep 5
    done
    echo "Ray did not come up on $1 nodes." >&2
    exit 1
}

start "${nodes[0]}" --head --port="$port" --include-dashboard=false --disable-usage-stats
await_nodes 1
for node in "${nodes[@]:1}"; do
    start "$node" --address="$address"
done
await_nodes "${#nodes[@]}"

# In the background, so that Slurm's warning reaches the driver, which then stores what it holds.
RAY_ADDRESS=$address selfcorrect run --engine vllm --disk-budget 600 "$@" &
driver=$!
trap 'kill -TERM "$driver"; wait "$driver"' TERM
wait "$driver"
