# The demo: scikit-learn's handwritten digits at four simulated sites.
name: digits
data: {source: digits, image_size: 16, holdout: 0.2}
views: {crop: [0.7, 1.0], flip: false, rotate: 15, shift: 0.08, gamma: 0.5, brightness: 0.2}
model: {objective: lejepa, encoder: convnet, width: 96, depth: 3, pooling: flatten}
train: {steps: 2400, batch_size: 64}
federation: {sites: 4, partition: dirichlet, rounds: 20}
