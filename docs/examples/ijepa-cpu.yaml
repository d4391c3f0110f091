# I-JEPA on Fashion-MNIST, at a size for two CPU cores.
extends: ijepa
data: {image_size: 28}
model: {patch: 7, width: 96, depth: 3, pred_depth: 2, pred_width: 48, ema: [0.995, 1.0]}
train: {steps: 2000, lr: 1.0e-3}
