# I-JEPA on Fashion-MNIST, at a size for two CPU cores.
extends: ijepa
views: {gamma: 1.0, brightness: 0.5}
model: {stem: conv, patch: 8, width: 96, depth: 1, pooling: flatten, pred_depth: 1, pred_width: 48, ema: [0.99, 0.999]}
train: {steps: 2000, optimizer: muon, lr: 4.0e-3}
