# A small form of AlgoPerf's workload, on fake batches, for `jepaflow check` only.
name: librispeech_conformer
train: {steps: 400, batch_size: 8, precision: float32}
workload: {network: librispeech_conformer}
