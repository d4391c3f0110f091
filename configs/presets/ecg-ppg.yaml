# Recordings of ECG and PPG: give them with --data. docs/signal-objectives.md compares the objectives.
name: ecg-ppg
data: {kind: signal, holdout: 0.1}
views: {stretch: 0.5, shift: 0.1, echo: 0.8, noise: 0.4}
model:
  objective: cross_lejepa
  encoder: convnet
  width: 128
  depth: 5
  projector: [128, 32]
  sigreg_weight: 0.01
  # For `encoder: vit`: patches of 0.4 s.
  patch: 50
  heads: 2
  # For the objectives that predict latents.
  mask_ratio: 0.5
  pred_depth: 4
  pred_width: 32
  query_mode: learned
  log_uniform_frac: 0.6
  ema: [0.996, 0.9999]
  ema_ramp: 0.3
  ema_steps: 25000
train: {steps: 1600, batch_size: 32, lr: 4.0e-3, weight_decay: 0.5}
federation: {rounds: 20}
