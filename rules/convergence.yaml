# Epochs to target of the reference, by problem and global batch size, from `harness calibrate`.
# Each point is the training seeds 1 to 10 on one rank: on a CPU in fp32 unless it says otherwise.
tiny:
  2: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
  4: [2, 2, 2, 2, 2, 2, 2, 2, 2, 2]
  8: [3, 3, 3, 3, 3, 3, 3, 3, 3, 3]
small:
  2: [1, 2, 2, 2, 2, 2, 2, 2, 2, 2]
