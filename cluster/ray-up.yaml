# From the repository's root: ray up cluster/ray-up.yaml
# It has never been launched; docs/deploy.md has the steps. Change what says `example`, and the region.
cluster_name: reelserve
max_workers: 4
idle_timeout_minutes: 10 # a new node takes minutes to load a model

provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu} # it must have uid 1000, like the image's user
auth_mode: token # `ray up` copies this machine's token to every node

docker:
  image: registry.example.com/reelserve:0.2.0
  container_name: reelserve
  run_options: [--env-file=/home/ubuntu/reelserve.env, --ulimit=nofile=65536:65536]
  # Ray adds only --runtime=nvidia, which shows no GPU to an image that does not ask for one.
  # Not on the head, where Docker would refuse it.
  worker_run_options: [--gpus=all]

# The machine image needs Docker, the AWS CLI, NVIDIA's container toolkit and driver 580 or later.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # keeps replicas off the head
    node_config:
      InstanceType: m6i.xlarge
      ImageId: ami-example
      IamInstanceProfile: {Name: example}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    min_workers: 2
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: ami-example
      IamInstanceProfile: {Name: example}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3}}]

file_mounts:
  /home/ray/serve.yaml: cluster/profiles/nodes.yaml

# On each host, before its container starts.
initialization_commands:
  - >-
    umask 077 && aws ssm get-parameter --region us-west-2 --name /reelserve/env --with-decryption
    --query Parameter.Value --output text > /home/ubuntu/reelserve.env

setup_commands: [] # the image has everything; Ray's defaults would install another Ray
head_setup_commands:
  - pip install --user boto3 aiobotocore # named together, so that pip keeps a botocore that suits both
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --metrics-export-port=8080 --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy /home/ray/serve.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
