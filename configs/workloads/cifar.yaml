# A convnet on 32×32 colour images: give CIFAR's files, or others, with --data. The target is for EuroSAT.
name: cifar
data: {image_size: 32, holdout: 0.2}
views: {crop: [0.7, 1.0], flip: true, gamma: 0, brightness: 0}
model: {encoder: convnet, width: 128, depth: 4, pooling: mean}
train: {steps: 600, batch_size: 64, lr: 4.0e-3}
workload: {network: cnn, target: 0.75}
