# The demo: scikit-learn's handwritten digits at four simulated sites.
name: digits
data: {source: digits, image_size: 16, holdout: 0.2}
views: {crop: [0.6, 1.0], flip: false, rotate: 20, shift: 0.05, gamma: 0.5, brightness: 0.2}
model: {objective: lejepa, encoder: convnet, width: 96, depth: 3, pooling: flatten, projector: [256, 16], sigreg_weight: 0.02}
train: {steps: 2400, batch_size: 64, lr: 4.0e-3}
federation: {sites: 4, partition: dirichlet, rounds: 20}
