# Epochs to target of the reference, by problem and global batch size, from `harness calibrate`.
{}
