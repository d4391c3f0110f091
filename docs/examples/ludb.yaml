# LUDB: twelve-lead ECGs of 10 s, with their diagnoses in the comments of each WFDB header.
extends: signals
name: ludb
data:
  source: ../../../shared/data/ludb/data
  labels: {path: ../../../shared/data/ludb/data/*.hea, columns: [Rhythm, Electric axis of the heart]}
  holdout: 0.3
