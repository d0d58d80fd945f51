# The six problems. A setting that is not named here has the default of schemas/settings.schema.json.
# `global_batch` is the reference global batch; `dataset_digest` is the digest of the generated data.
tiny:
  meant_for: any laptop
  global_batch: 4
  dataset_digest: null
  settings: {problem_scale: 4, unet_bottleneck_dim: 2, unet_base_width: 16, starting_learning_rate: 0.005, epochs: 20}
small:
  meant_for: a CPU node
  global_batch: 2
  dataset_digest: null
  settings: {problem_scale: 5, unet_bottleneck_dim: 3, unet_base_width: 16, starting_learning_rate: 0.003, epochs: 30}
medium:
  meant_for: one GPU
  global_batch: 1
  dataset_digest: null
  settings: {problem_scale: 7, unet_bottleneck_dim: 3, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
large:
  meant_for: one GPU node
  global_batch: 1
  dataset_digest: null
  settings: {problem_scale: 8, unet_bottleneck_dim: 3, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
xlarge:
  meant_for: a rack
  global_batch: 6
  dataset_digest: null
  settings: {problem_scale: 9, unet_bottleneck_dim: 4, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
full:
  meant_for: a supercomputer
  global_batch: 6
  dataset_digest: null
  settings: {problem_scale: 10, unet_bottleneck_dim: 5, unet_base_width: 64, starting_learning_rate: 0.001, epochs: 5000}
