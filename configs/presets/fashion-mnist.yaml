# Fashion-MNIST at four sites that share no class.
name: fashion-mnist
data: {source: fashion-mnist}
views: {crop: [0.6, 1.0], gamma: 1.0, brightness: 0.5}
model: {objective: lejepa, encoder: convnet, pooling: flatten}
train: {steps: 4400, batch_size: 64}
federation: {sites: 4, partition: by_class, rounds: 25, server_optimizer: nesterov}
