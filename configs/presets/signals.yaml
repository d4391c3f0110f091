# Recordings with any channels: give them with --data. docs/signal-objectives.md explains the training.
name: signals
data:
  kind: signal
  holdout: 0.2
  signals: {channels: auto, incomplete: keep, defects: keep, stride: 2}
views: {stretch: 0.4, shift: 0.1, echo: 0.5, noise: 0.2, nearby: 8, sensor_dropout: 0.2, motion: 1.5}
model:
  objective: sensor_lejepa
  encoder: convnet
  width: 128
  depth: 5
  projector: [128, 32]
  sigreg_weight: 0.01
  # For `encoder: vit`: patches of 0.4 s.
  patch: 50
  heads: 2
train: {steps: 800, batch_size: 32, lr: 4.0e-3, weight_decay: 0.5}
federation: {rounds: 10}
gpu: {model.width: 256, train.batch_size: 128, train.steps: 2400}
