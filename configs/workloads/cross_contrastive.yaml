extends: cross_lejepa.yaml
name: cross_contrastive
model: {objective: cross_contrastive}
train: {steps: 200}
workload: {target: 1.1}
