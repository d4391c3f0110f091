# A perceptron on small grey images. The target is for Fashion-MNIST; --data takes MNIST's own files too.
name: mnist
data: {source: fashion-mnist}
views: {crop: false, flip: false, gamma: 0, brightness: 0}
model: {width: 128, depth: 2}
train: {steps: 1200, batch_size: 128, lr: 2.0e-3}
workload: {network: mlp, target: 0.875}
