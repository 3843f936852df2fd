"""Scaling studies: planning the runs, making them here or under Slurm, and collecting their times."""
