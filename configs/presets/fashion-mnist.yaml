# Fashion-MNIST at four sites that share no class.
name: fashion-mnist
data: {source: fashion-mnist}
views: {crop: [0.6, 1.0], gamma: 1.0, brightness: 0.5}
model: {objective: lejepa, encoder: convnet, width: 64, depth: 3, pooling: flatten, projector: [128, 16], sigreg_weight: 0.02}
train: {steps: 768, batch_size: 64, optimizer: muon, lr: 2.0e-2, momentum: 0.8, weight_decay: 0.7}
federation: {sites: 4, partition: by_class, rounds: 6}
gpu: {model.width: 192, train.batch_size: 256, train.steps: 3072, federation.rounds: 12}
