# A workstation with one GPU.
submitter: example
problem: medium
system:
  name: workstation
  device: cuda
  accelerators_per_node: 1
  accelerator_memory_capacity: 24 GB
run:
  torch_compile: true
