# JEPA adaptation of a frozen published model, to any images: give them with --data. It needs the extra `hf`.
name: adapt
views: {crop: [0.6, 1.0], flip: true, gamma: 0.2, brightness: 0.2}
model: {objective: adapt, init: "hf:facebook/dinov2-small", projector: [256, 16], sigreg_weight: 0.02, sigreg_directions: 32}
train: {steps: 1000, batch_size: 128, lr: 3.0e-3, precision: float32}
federation: {rounds: 10}
# Each noised or augmented sample of an evaluation is one more pass through the frozen model.
spectral: {timesteps: [], max_samples: 256}
verification: {every: 10}
