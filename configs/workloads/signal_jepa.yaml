extends: cross_lejepa.yaml
name: signal_jepa
model: {objective: signal_jepa}
train: {steps: 150}
workload: {target: 2.5}
