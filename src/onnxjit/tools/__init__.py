"""The tools behind the command line: diff, profile, stages and the tuner."""
