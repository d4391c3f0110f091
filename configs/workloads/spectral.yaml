# The diffusion's leading singular functions, on scikit-learn's digits.
name: spectral
data: {source: digits, image_size: 16, holdout: 0.4}
model: {objective: spectral, encoder: convnet, width: 64, depth: 3}
spectral: {outputs: 16}
train: {steps: 400, batch_size: 128, lr: 3.0e-3}
workload: {target: 0.83}
