# I-JEPA on a small vision transformer. It is sized for a GPU; docs/algorithms.md has a size for a CPU.
name: ijepa
data: {source: fashion-mnist, image_size: 32}
views: {crop: [0.7, 1.0], flip: true, gamma: 0, brightness: 0}
model: {objective: ijepa, encoder: vit, patch: 4, width: 192, heads: 3, depth: 6, pred_depth: 3, pred_width: 96}
train: {steps: 3000, batch_size: 64, lr: 1.0e-3, warmup: 0.1}
federation: {rounds: 20}
