"""What elementwise ops compute for one element, as scalar StableHLO."""
