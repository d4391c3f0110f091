# The demo: scikit-learn's handwritten digits at four simulated sites.
name: digits
data: {source: digits, image_size: 16, holdout: 0.2}
views: {crop: [0.6, 1.0], flip: false, rotate: 10, shift: 0.05, gamma: 0.5, brightness: 0.2}
model: {objective: lejepa, encoder: convnet, width: 96, depth: 3, pooling: flatten, projector: [128, 16], sigreg_weight: 0.02}
train: {steps: 512, batch_size: 64, optimizer: muon, lr: 1.6e-2, momentum: 0.8, weight_decay: 0.7}
federation: {sites: 4, partition: dirichlet, rounds: 8}
