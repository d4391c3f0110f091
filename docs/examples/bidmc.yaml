# BIDMC's CSV export: heart rate from the monitor's numerics, split by patient.
extends: ecg-ppg
name: bidmc
data:
  source: ../../../shared/data/bidmc
  labels:
    path: ../../../shared/data/bidmc/*_Numerics.csv
    time: Time [s]
    columns: [HR]
  group:
    path: ../../../shared/data/bidmc/*_Fix.txt
    pattern: 'matched wdb ID: (\S+)'
  holdout: 0.3
