extends: cross_lejepa.yaml
name: lagged_jepa
model: {objective: lagged_jepa}
train: {steps: 100}
workload: {target: 2.0}
