# LeJEPA on scikit-learn's digits.
name: lejepa
data: {source: digits, image_size: 16, holdout: 0.4}
views: {crop: [0.6, 1.0], flip: false, rotate: 20, shift: 0.05, gamma: 0.5, brightness: 0.2}
model: {objective: lejepa, encoder: convnet, width: 96, depth: 3, pooling: flatten, projector: [256, 16], sigreg_weight: 0.02}
train: {steps: 400, batch_size: 64, lr: 4.0e-3}
workload: {target: 0.91}
