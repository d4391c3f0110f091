# BAMI: heart rate from three PPG sensors and an accelerometer at the wrist, during exercise. There is no time column.
extends: signals
name: wrist-ppg
data:
  source: ../../../shared/data/wrist-ppg
  labels: {path: ../../../shared/data/wrist-ppg/*_bpm.csv, span: [start, end]}
  signals:
    channels: {ppg: [ppg1, ppg2, ppg3], acc: [acc_x, acc_y, acc_z]}
    csv_rate: 50
    rate: 50
  holdout: 0.25
