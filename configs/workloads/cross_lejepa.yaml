# ECG and PPG: give recordings with --data, and their labels. The target is for BIDMC's heart rate, in beats a minute.
name: cross_lejepa
data: {kind: signal, holdout: 0.3}
views: {stretch: 0.5, shift: 0.1, echo: 0.8, noise: 0.4}
model:
  objective: cross_lejepa
  encoder: convnet
  width: 128
  depth: 5
  heads: 2
  pooling: mean
  projector: [128, 32]
  sigreg_weight: 0.01
  pred_depth: 4
  pred_width: 32
  ema: [0.996, 0.9999]
  ema_ramp: 0.3
  ema_steps: 25000
train: {steps: 200, batch_size: 32, lr: 4.0e-3, weight_decay: 0.5}
workload: {target: 1.0}
