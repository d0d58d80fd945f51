# How far `harness audit` lets a log differ from the reference. Losses are compared relatively.
# docs/reviewing.md has the honest differences that these rest on.
fp32: {dice_flips: 2, validation_loss: 0.0001, first_loss: 0.0001, later_losses: 0.01}
tf32: {dice_flips: 3, validation_loss: 0.002, first_loss: 0.002, later_losses: 0.03}
fp16: {dice_flips: 3, validation_loss: 0.002, first_loss: 0.002, later_losses: 0.03}
bf16: {dice_flips: 4, validation_loss: 0.005, first_loss: 0.005, later_losses: 0.05}
rerun:
  compared_epochs: 3
  loss: 0.2
  dice: 0.4
  epochs: 1
  epochs_fraction: 0.5
  # Tighter, where the same seeds have been trained at several layouts.
  in_fp32:
    tiny: {loss: 0.05, dice: 0.15}
    small: {loss: 0.05, dice: 0.15}
