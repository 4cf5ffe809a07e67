# A Segwright plan. Edit it and give it to `segwright train --config`; what you delete is planned afresh.
# Lists with a number for each axis run (z, y, x) or (y, x).
format: 1

# The voxel size in mm, for files that state none.
spacing: null

# If set, label values above it are one class, and the rest is background.
threshold: null

# If true, a case's files are paired voxel by voxel, whatever their headers say.
trust_grid: false

# The images have little or no flat border.
crop: false

# The median voxel size, in voxels.
target_spacing: [1.0, 1.0]

# One entry a channel. Where the mean and spread are null, each image is standardised by its own.
normalisation: [{clip: null, mean: null, std: null, masked: false}]

# Set by you.
patch: [24, 24]

# Small, since more steps gain more than larger ones.
batch: 4

# The number of batches in one update.
accumulate: 1

# The share of patches placed on a class. The rarest class fills 13% of the images.
foreground_share: 0.33

# A lean U-Net of 0.0012 million parameters: the largest that the budget trains well, with 30 steps.
network:
  # Set by you.
  widths: [4, 8]
  kernels: [[3, 3], [3, 3]]
  strides: [[1, 1], [2, 2]]
  encoder_blocks: [1, 2]
  decoder_blocks: [1]
  residual: false
  skips: add
  norm: batch

# Strong: the run will see each voxel about 40 times.
augmentation:
  # Not where position tells something: along y, bright and dark keep their order.
  mirror_axes: [1]
  turn_axes: []
  warp_axes: [0, 1]
  warp_share: 0.7
  rotation_degrees: 10.0
  scale: 0.15
  contrast: 0.15
  brightness: 0.15
  gamma: 0.25
  noise: 0.05

# Cross-entropy minus Dice, summed over the batch, since a patch may lack a class.
loss:
  dice: batch
  dice_background: false
  dice_weight: 1.0
  cross_entropy_weight: 1.0

# Muon reaches a given Dice in the fewest steps.
optimizer:
  name: muon
  # Set by you.
  lr: 0.1
  momentum: 0.8
  weight_decay: 0.05
  clip_norm: 12.0
  clip_value: null
  non_finite: raise

# A short warm-up, then a long fall to 0 at the end of the budget.
schedule:
  name: trapezoid
  warmup: 0.04
  warmup_from: 0.1
  decay: 0.7
  milestones: [0.75, 0.875]

# Set by you.
precision: fp32

# Pseudo-Dice on fixed patches, for about 1% of the time. Whole cases are scored at the end.
validation:
  # Set by you.
  times: 1
  batches: 2

# Checksum e81ea7a3: once edited, this file is never overwritten.
