# One image for the head, the workers and the driver. From the repository root:
#   docker build -f cluster/Dockerfile -t REGISTRY/selfcorrect .
# torch's wheels bring CUDA's libraries, so the nodes need only NVIDIA's container toolkit and its driver, 580 or later.
FROM python:3.11-slim-bookworm

# KubeRay's health checks use wget, and the cluster launcher copies files with rsync and ssh.
# torch.compile builds with the C compiler on GPUs, and with the C++ compiler on CPUs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray \
    && install --directory --owner ray /results

WORKDIR /opt/selfcorrect
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY selfcorrect selfcorrect
COPY sweeps sweeps
# vLLM pins its own torch, and through mistral-common needs an older numpy than the tests use.
RUN grep --invert-match --extended-regexp '^(numpy|torch)==' constraints.txt > image-constraints.txt \
    && pip install --no-cache-dir --constraint image-constraints.txt ".[train,vllm]"

# The token itself is given when the container starts. Never build one into an image.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# NVIDIA_VISIBLE_DEVICES is left to whoever starts the container. Set to all here, it would show a Kubernetes pod
# that asked for no GPU those of other pods. Use `docker run --gpus all --shm-size 32g`: vLLM's tensor parallelism
# needs more shared memory than Docker's 64 MB.
USER 1000
# Mount durable storage here: a container's own disk goes with it.
WORKDIR /results
CMD ["selfcorrect", "--help"]
