"""What a run needs of its machine: files, a back end, memory, signals and checkpoints."""
