# A Segwright plan. Edit it and give it to `segwright train --config`; what you delete is planned afresh.
# Lists with a number for each axis run (z, y, x) or (y, x).
format: 1

# As the labels show.
task: semantic

# For the task classify: the column of cases.csv that holds the class.
target: null

# For texts: the field that holds them.
field: null

# If true, the labels are alpha mattes, and train as they are.
soft_labels: false

# nnunet, or nnunet-resenc-m, -l or -xl, plans as nnU-Net does, whatever the budget.
preset: null

# The voxel size in mm, for files that state none.
spacing: null

# If set, label values above it are one class, and the rest is background.
threshold: null

# If true, a case's files are paired voxel by voxel where their headers disagree.
trust_grid: false

# If set, voxels with this label value count neither in training nor in scores.
ignore: null

# A voxel has one class.
overlap: false

# Every class is drawn.
partial_labels: false

# For cases too large to hold: the boxes of them that are read.
chunks:
  enabled: false
  grid: null
  overlap: false
  most: 200
  steps: null

# Whose way of cropping and resampling: segwright or nnunet.
preprocessing: segwright

# The images have little or no flat border.
crop: false

# If set, the images are resized by these factors, in place of the planner's choice.
input_scale: null

# The median voxel size, in voxels.
target_spacing: [1.0, 1.0]

# One entry a channel. Where the mean and spread are null, each image is standardised by its own.
normalisation: [{clip: null, mean: null, std: null, masked: false, unit_range: false}]

# It holds the median case, 20 x 20.
patch: [20, 20]

# Small, since more steps gain more than larger ones.
batch: 4

# The number of batches in one update.
accumulate: 1

# The share of patches placed on a class. The rarest class fills 13% of the images.
foreground_share: 0.33

# A lean U-Net of 0.091 million parameters: the largest that the budget trains well, with 2 steps.
network:
  widths: [16, 32, 64]
  kernels: [[3, 3], [3, 3], [3, 3]]
  strides: [[1, 1], [2, 2], [2, 2]]
  encoder_blocks: [1, 2, 2]
  decoder_blocks: [1, 1]
  residual: false
  mobile: false
  skips: add
  norm: batch
  leak: 0.0
  bias: false
  init: uniform
  dropout: 0.0

# If set, a network of these cells, as search finds them, with the sizes under network.
cells:
  down: []
  up: []

# The dendrites of a grown model, which --init takes over.
grown: []

# The encoder of a pre-training run, which --init turns on.
transformer:
  width: 128
  depth: 4
  heads: 4
  stochastic_depth: 0.0
  gain: 1.0
  token_2d: 16
  token_3d: 8
  size_2d: [128, 128]
  size_3d: [32, 32, 32]
  words: 64
  vocabulary: 2048
  token_norm: true
  eps: 1.0e-06
  enabled: false

# Mild: the run will see each voxel about 3 times.
augmentation:
  recipe: segwright
  # Not where position tells something: along y, 1 and 2 keep their order.
  mirror_axes: [1]
  turn_axes: []
  warp_axes: [0, 1]
  warp_share: 0.7
  rotation_degrees: 6.0
  scale: 0.06
  contrast: 0.1
  brightness: 0.1
  gamma: 0.0
  noise: 0.0

# --with sections imitates the faults of serial sections.
sections:
  enabled: false
  missing: 0.5
  misalignment: 0.5
  displacement: 16
  motion_blur: 0.5
  cut_blur: 0.5
  cut_noise: 0.75
  missing_parts: 0.9

# Cross-entropy minus Dice, summed over the batch, since a patch may lack a class.
loss:
  dice: batch
  dice_background: false
  dice_weight: 1.0
  cross_entropy_weight: 1.0
  exclusion_weight: 2.0
  exclusion_cross_entropy_weight: 0.0

# For the task instances: what the network learns.
maps:
  targets: []
  regularisers: []

# For the task instances: how its maps become objects.
decoder:
  name: watershed
  foreground: null
  marker: null
  contour: null
  distance: null
  affinity: null
  least_marker: null
  least_size: null
  small: remove

# For the task count.
count:
  sigma: 1.0
  dots: true
  attention: false
  optimizers: one
  objectives: [{name: segmentation, weight: 1.0, optimizer: null, schedule: null, start: 0.0}, {name: density, weight: 1.0, optimizer: null, schedule: null, start: 0.0}, {name: count, weight: 0.002, optimizer: null, schedule: null, start: 0.0}]

# For the task classify.
class_balance: 0.0

# Muon reaches a given Dice in the fewest steps.
optimizer:
  name: muon
  lr: 0.03
  momentum: 0.8
  weight_decay: 0.05
  square_decay: null
  decays_vectors: true
  slow: []
  slow_share: 0.1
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

# This device has no fast 16-bit arithmetic.
precision: fp32

# Only on a GPU, and only a long run repays the start-up.
compile: false

# Pseudo-Dice on fixed patches, for about 1% of the time. Whole cases are scored at the end.
validation:
  times: 5
  batches: 2

# --with deep-supervision turns it on.
deep_supervision:
  enabled: false

# --with auxiliary-outputs turns it on.
auxiliary_outputs:
  enabled: false
  weights: []

# --with mixup turns it on.
mixup:
  enabled: false
  alpha: 1.0
  mode: add
  weight: 1.0
  loss: cross-entropy
  previews: 0

# --with cutmix turns it on.
cutmix:
  enabled: false
  alpha: 1.0
  mode: add
  weight: 1.0
  loss: cross-entropy
  previews: 0

# --with search turns it on.
search:
  enabled: false
  share: 0.3
  nodes: 3
  zero: false
  warmup: 0.2
  lr: 0.0003
  cost_weight: 0.02

# --with dendrites turns it on.
dendrites:
  monitor: pseudo_dice
  mode: null
  enabled: false
  patience: 10
  longest: 250
  smoothing: 1.0
  most: 100
  most_parameters: null
  modules: []
  exclude: []
  activation: sigmoid
  grow: true

# --with plateau turns it on.
plateau:
  monitor: pseudo_dice
  mode: null
  enabled: false
  factor: 0.5
  patience: 5
  delta: 0.0001
  smoothing: 5
  cooldown: 0
  floor: 1.0e-08

# --with early-stopping turns it on.
early_stopping:
  monitor: pseudo_dice
  mode: null
  enabled: false
  patience: 10
  delta: 0.0001
  restore: true

# --with swa turns it on.
swa:
  enabled: false
  start: 0.75
  rate: 0.05
  period: 10
  refresh_batches: 20

# --with ema turns it on.
ema:
  enabled: false
  decay: 0.999

# --with postprocessing turns it on.
postprocessing:
  enabled: false

# Your own network, loss and metrics, by the names of their entry points.
custom:
  network: null
  loss: null
  metrics: []

# If private, report.html leaves out case names, paths and images.
report:
  private: false

# Grids of patches, for TensorBoard. --with pictures also saves them as PNG.
pictures:
  every: null
  unit: step
  enabled: false
  kinds: [probability, tile]
  rows: 3
  palette: []
  notebook: false

# Scalars and pictures, for: tensorboard --logdir RUN
tensorboard:
  enabled: true

# --with gradient-monitor reports the gradients of the first and last layers.
gradient_monitor:
  every: 100
  unit: step
  enabled: false
  layers: []
  histograms: true

# Checksum fe96af34: once edited, this file is never overwritten.
