"""The specialize stage: shapes are checked and ranked, and elementwise ops are fused."""
