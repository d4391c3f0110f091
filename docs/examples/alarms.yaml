# The 16 s before ICU alarms, each true or false. Records differ in their leads, and have a PPG, an ABP or both.
extends: signals
name: alarms
data:
  source: ../../../shared/data/alarms
  holdout: 0.3
