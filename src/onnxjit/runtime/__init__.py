"""Loads a plan and runs it. It imports no compiler.

There is one way to run: a native call that interprets the plan's bytecode. That checks the guards,
evaluates the dims, runs the CPU's tasks and follows the jumps, also in a run that is timed. It asks
a `Host` for memory and for steps: host tasks, Python operators, and the ordering of a segment that
has GPUs or several queues. Only for GPUs are arguments packed in Python, and kept for 128 shapes.
"""
