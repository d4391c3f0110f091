# I-JEPA on Fashion-MNIST. It is the longest workload: its probe only rises after some 500 steps.
name: ijepa
data: {source: fashion-mnist, image_size: 28}
views: {crop: [0.7, 1.0], flip: true, gamma: 0, brightness: 0}
model:
  objective: ijepa
  encoder: vit
  patch: 7
  width: 64
  depth: 2
  heads: 2
  pooling: mean
  pred_depth: 1
  pred_width: 32
  ema: [0.995, 1.0]
train: {steps: 2000, batch_size: 32, lr: 1.0e-3, warmup: 0.1}
workload: {target: 0.47}
