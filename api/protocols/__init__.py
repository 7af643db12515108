"""Other tools' cache protocols. Each tool has a namespace, which is also the first part of its paths."""
