"""Cuts a graph in TensorFlow's dialect into clusters that compile, and replaces each with a call.

It runs in a compile process. Start at `partitioner`, which takes each block of the graph through these steps:

    graph, islands    read the block as nodes with dependencies
    ranks             infer the ranks that the types leave open
    screening         decide which ops are candidates
    selection         choose the clusters, by repeating the next three until they drop no more ops:
      clustering      group the candidates without forming a cycle
      constraints     drop ops that need a rank, a shape or a value that their cluster cannot know
      verification    drop ops that the compiler refuses
    outlining         write each cluster as a source of its own
    rewriting         replace each cluster with a call
"""
