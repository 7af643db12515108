"""The legalize stage: every input dialect becomes one small set of ops over scalar StableHLO bodies."""
