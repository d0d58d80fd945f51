# 48 nodes with four NVIDIA GPUs each: 6 replicas of 32 shards, with the data staged to each node's disk.
submitter: example
problem: xlarge
system:
  name: nvidia-cluster
  nodes: 48
  ranks_per_node: 4
  device: cuda
  accelerators_per_node: 4
  accelerator_model_name: NVIDIA H100
  accelerator_memory_capacity: 80 GB
  host_memory_capacity: 512 GB
  host_networking: InfiniBand NDR
run:
  dc_num_shards: [2, 4, 4]
  dataset_dir: /lustre/scratch/fractalbench
stage_dir: /local/scratch
launcher:
  kind: slurm
  partition: gpu
  account: acceptance
  time_limit: "4:00:00"
  env:
    NCCL_SOCKET_IFNAME: ib0
container:
  runtime: apptainer
  image: fractalbench.sif
