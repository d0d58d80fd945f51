# One node with eight GPUs, which share each sample. The harness starts the ranks inside the image.
submitter: example
problem: large
system:
  name: gpu-node
  ranks_per_node: 8
  device: cuda
  accelerators_per_node: 8
  accelerator_memory_capacity: 80 GB
run:
  dc_num_shards: [2, 2, 2]
  dataset_dir: /scratch/fractalbench
container:
  runtime: apptainer
  image: fractalbench.sif
