# Any images: give them with --data.
name: images
views: {crop: [0.2, 1.0], flip: true, gamma: 0.1, brightness: 0.1}
model: {objective: lejepa, encoder: convnet, pooling: mean, sigreg_weight: 0.02}
train: {steps: 6000, batch_size: 64}
federation: {rounds: 20}
