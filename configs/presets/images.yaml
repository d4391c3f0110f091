# Any images: give them with --data.
name: images
views: {crop: [0.3, 1.0], flip: true, gamma: 0.2, brightness: 0.2}
model: {objective: lejepa, encoder: convnet, pooling: mean}
train: {steps: 6000, batch_size: 64}
federation: {rounds: 20}
