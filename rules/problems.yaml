# The six problems. A setting that is not named here has the default of schemas/settings.schema.json.
# `global_batch` is the reference global batch; `dataset_digest` is the digest of the generated data.
tiny:
  meant_for: any laptop
  global_batch: 4
  dataset_digest: 05e2a1d9984f6d44478042acd4e60819c734657efa2304e25ffb8dad7b3a07fc
  settings: {problem_scale: 4, unet_bottleneck_dim: 2, unet_base_width: 16, starting_learning_rate: 0.002, epochs: 20}
small:
  meant_for: a CPU node
  global_batch: 2
  dataset_digest: 17936ca80273bac806da3dad600907faef0fdd5b451f044cb542d68bb3143fcb
  settings: {problem_scale: 5, unet_bottleneck_dim: 3, unet_base_width: 16, starting_learning_rate: 0.003, epochs: 30}
medium:
  meant_for: one GPU
  global_batch: 1
  dataset_digest: 4f133754c684a4fb0b3b1a772843a63467af601c9027ee0ec6156a37c574a5ca
  settings: {problem_scale: 7, unet_bottleneck_dim: 3, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
large:
  meant_for: one GPU node
  global_batch: 1
  dataset_digest: a413f3061f6db1ea427b9173c15737832213e29e6567a7425ff27480456e9345
  settings: {problem_scale: 8, unet_bottleneck_dim: 3, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
xlarge:
  meant_for: a rack
  global_batch: 6
  dataset_digest: 9e6841e8cde18355eaab7afe883bd0f512a21562d9da78fbe54e290a3b243aa4
  settings: {problem_scale: 9, unet_bottleneck_dim: 4, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
full:
  meant_for: a supercomputer
  global_batch: 6
  dataset_digest: 3b1678e3f0ef55fe67066f446f19ec8dd9b4071f2d6dec24cee6f96d8d7724bd
  settings: {problem_scale: 10, unet_bottleneck_dim: 5, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
