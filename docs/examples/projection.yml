# A machine that is not built yet, at three sizes, for `harness project`. Each size has 24 replicas.
submitter: example
problem: full
system:
  name: planned
  ranks_per_node: 4
  accelerators_per_node: 4
  accelerator_memory_capacity: 80 GB
run:
  local_batch_size: 1
launcher:
  kind: slurm
study:
  scaling: strong
  nodes: [384, 768, 1536]
  dc_num_shards: [[4, 4, 4], [4, 4, 8], [4, 8, 8]]
