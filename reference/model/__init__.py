"""The U-Net, its weights, its objective and the kernels for each device. Nothing here knows of ranks."""
