# The PhysioNet/CinC Challenge 2015: whether the alarm at 300 s was true. There are no patient ids.
extends: ecg-ppg
name: cinc2015
data:
  source: ../../../shared/data/cinc2015/training
  labels:
    path: ../../../shared/data/cinc2015/training/ALARMS
    header: [record, arrhythmia, true_alarm]
    columns: [true_alarm]
    span: [284, 300]
  signals: {stride: 4}
  holdout: 0.25
