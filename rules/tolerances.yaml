# How far `harness audit` lets a log differ from the reference. Losses are compared relatively.
fp32: {dice_flips: 2, first_loss: 0.0001, later_losses: 0.01}
tf32: {dice_flips: 3, first_loss: 0.002, later_losses: 0.03}
fp16: {dice_flips: 3, first_loss: 0.002, later_losses: 0.03}
bf16: {dice_flips: 4, first_loss: 0.005, later_losses: 0.05}
rerun: {compared_epochs: 3, loss: 0.2, epochs: 1, epochs_fraction: 0.5}
