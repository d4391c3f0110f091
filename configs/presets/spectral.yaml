# The diffusion's leading singular functions, learned on scikit-learn's digits.
# For other images, give --data and set data.image_size.
name: spectral
data: {source: digits, image_size: 16, holdout: 0.2}
model: {objective: spectral, encoder: convnet, width: 64, depth: 3}
spectral: {outputs: 16, timesteps: [0, 100, 200, 300, 400, 500, 600, 800]}
train: {steps: 1000, batch_size: 128, lr: 3.0e-3}
federation: {rounds: 20}
gpu: {model.width: 128, train.batch_size: 512, train.steps: 3000}
