# Any images: give them with --data.
name: images
views: {crop: [0.6, 1.0], window: 32, flip: true, gamma: 0.1, brightness: 0.1}
model: {objective: lejepa, encoder: convnet, pooling: mean, sigreg_weight: 0.02}
train: {steps: 4000, batch_size: 64, optimizer: muon, lr: 6.0e-3}
federation: {rounds: 20}
gpu: {views.window: 64, model.width: 512, train.batch_size: 256, train.steps: 10000}
