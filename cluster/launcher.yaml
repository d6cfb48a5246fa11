# Cloud VMs through Ray's cluster launcher, here on AWS. Fill in the image, the AMI and the file system, then:
#   ray up cluster/launcher.yaml
#   ray exec cluster/launcher.yaml \
#     'RAY_ADDRESS=auto selfcorrect run --preset olmo2 --engine vllm --disk-budget 700 --out /results/mlruns'
# The budget leaves room on a worker's disk of 1,000 GiB for the system and the image.
# The launcher's own security group opens SSH and nothing else. `ray dashboard` tunnels through it.
cluster_name: selfcorrect
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/selfcorrect
  container_name: selfcorrect
  head_run_options: ["--volume /mnt/results:/results"]
  # The launcher adds at most --runtime=nvidia, which passes no GPU to an image that does not ask for one.
  # NCCL pins the memory that it shares between shards.
  # Ray's object store may take 30% of the memory in /dev/shm, and vLLM's tensor parallelism needs room beside it.
  worker_run_options: ["--gpus all", "--ulimit memlock=-1", "--shm-size=144g"]

# torch's wheel needs NVIDIA's driver 580 or later, and the launcher's default AMI is an Ubuntu 18.04. For a current one:
#   aws ssm get-parameter --region us-east-1 --query Parameter.Value \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: AMI
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000}}]

# Results go to EFS, which outlives `ray down`. Its root folder must be writable by user 1000.
initialization_commands:
  - sudo mkdir -p /mnt/results
  - mountpoint -q /mnt/results || sudo mount -t nfs4 -o nfsvers=4.1 FILE_SYSTEM.efs.us-east-1.amazonaws.com:/ /mnt/results

setup_commands: []
head_setup_commands: ["pip install --user boto3"]
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
