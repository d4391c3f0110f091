extends: cross_lejepa.yaml
name: cross_jepa
model: {objective: cross_jepa}
train: {steps: 140}
workload: {target: 2.0}
