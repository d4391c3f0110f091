# A small form of AlgoPerf's workload, on fake batches, for `jepaflow check` only.
name: criteo1tb_test
train: {steps: 400, batch_size: 8, precision: float32}
workload: {network: criteo1tb_test}
