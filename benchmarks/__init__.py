"""Speed, as ratios between things measured in one run. docs/performance.md has the method and the figures."""
