# The peer's model, views and optimizer, at four sites that share no class. The studies of federation use it too.
name: four-layers
data: {source: fashion-mnist}
views: {crop: [0.6, 1.0], gamma: 1.0, brightness: 0.5}
model: {objective: lejepa, encoder: convnet, width: 192, depth: 4, pooling: flatten}
train: {steps: 4400, batch_size: 64, optimizer: adamw, lr: 2.0e-3}
federation: {sites: 4, partition: by_class, rounds: 25, server_optimizer: nesterov}
