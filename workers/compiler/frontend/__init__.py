"""The compiler's front end: from a source in any input dialect to a graph of tensors with known ranks."""
