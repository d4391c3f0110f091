# Fashion-MNIST at four sites, for what two fast CPU cores do in ten minutes.
extends: fashion-mnist
model: {width: 128}
train: {steps: 56000, lr: 6.0e-3, momentum: 0.9, weight_decay: 0.05}
federation: {rounds: 40}
