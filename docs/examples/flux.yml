# 32 nodes with four AMD GPUs each: 4 replicas of 32 shards. Start it with
#   flux batch --nodes=32 --exclusive --time-limit=4h --wrap harness run flux.yml
submitter: example
problem: xlarge
system:
  name: flux-cluster
  nodes: 32
  ranks_per_node: 4
  device: cuda
  accelerators_per_node: 4
  accelerator_model_name: AMD Instinct MI300A
  accelerator_memory_capacity: 128 GB
  host_memory_capacity: 512 GB
  host_networking: HPE Slingshot
run:
  dc_num_shards: [2, 4, 4]
  dataset_dir: /lustre/scratch/fractalbench
launcher:
  kind: flux
  env:
    NCCL_SOCKET_IFNAME: hsn0
