# A small form of AlgoPerf's workload, on fake batches, for `jepaflow check` only.
name: imagenet_vit
train: {steps: 400, batch_size: 8, precision: float32}
workload: {network: imagenet_vit}
