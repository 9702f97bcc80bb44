"""Starting ranks on this machine, on Ray or through Slurm."""
