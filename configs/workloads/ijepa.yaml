# I-JEPA on scikit-learn's digits.
name: ijepa
data: {source: digits, image_size: 16, holdout: 0.4}
views: {crop: [0.7, 1.0], flip: false, gamma: 0, brightness: 0}
model:
  objective: ijepa
  encoder: vit
  patch: 4
  width: 48
  depth: 2
  heads: 2
  pooling: mean
  pred_depth: 1
  pred_width: 32
  target_blocks: 2
  ema: [0.98, 1.0]
train: {steps: 600, batch_size: 32, lr: 2.0e-3, warmup: 0.1}
workload: {target: 0.5}
