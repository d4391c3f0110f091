# Fashion-MNIST at four sites, for what two CPU cores do in ten minutes.
extends: fashion-mnist
model: {width: 128}
train: {steps: 16000, lr: 6.0e-3}
federation: {rounds: 40}
