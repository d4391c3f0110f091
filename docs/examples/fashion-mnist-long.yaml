# The best Fashion-MNIST encoder that two CPU cores train in ten minutes.
extends: fashion-mnist
train: {steps: 16000}
federation: {rounds: 80}
