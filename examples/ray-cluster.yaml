# A Ray cluster on AWS: a small head, and up to four nodes of 8 H100s that start when a job asks for them.
# Fill in the three values in capitals, then:
#
#   pip install 'ray[default]==2.61.0' boto3
#   ray up examples/ray-cluster.yaml
#   ray attach examples/ray-cluster.yaml --tmux
#   softexposure launch ray --nodes 4 --ranks-per-node 8 \
#       data.train=/shared/train run.dir=/shared/runs/first exposure.cache_dir=/shared/cache
cluster_name: softexposure
auth_mode: token
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/softexposure:0.1.0  # Built from the Dockerfile.
  container_name: softexposure
  run_options: [--volume=/shared:/shared, --shm-size=64g, --ulimit=nofile=65536:65536, --ulimit=memlock=-1]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # No rank runs here.
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image YOUR_AMI  # With Docker, the NVIDIA container toolkit and a driver for CUDA 13.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

# These run on the host. The file system must be writable for user 1000.
initialization_commands:
  - sudo mkdir -p /shared
  - mountpoint -q /shared || sudo mount -t nfs4 -o nfsvers=4.1,hard YOUR_NFS_SERVER:/ /shared

# The image has everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# With statistics off, a head still reports that they are off, unless the report's URL is empty.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL= RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
    ray start --head --port=6379 --node-ip-address="$(hostname -I | cut -d ' ' -f 1)"
    --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_ENABLED=0 ray start --address="$RAY_HEAD_IP:6379"
