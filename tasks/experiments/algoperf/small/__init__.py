"""Small forms of AlgoPerf's large workloads, on fake batches, for `jepaflow check` only."""
