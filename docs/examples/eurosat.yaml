# Satellite tiles, which have no up or down, for what two CPU cores do in ten minutes. Give them with --data.
extends: images
views: {turns: true}
train: {steps: 10000}
