# Satellite tiles, which have no up or down. Give them with --data.
extends: images
views: {turns: true}
train: {steps: 10000}
