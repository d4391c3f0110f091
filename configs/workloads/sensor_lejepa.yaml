extends: cross_lejepa.yaml
name: sensor_lejepa
views: {stretch: 0.4, echo: 0.5, noise: 0.2, nearby: 8, sensor_dropout: 0.2}
model: {objective: sensor_lejepa}
workload: {target: 2.0}
