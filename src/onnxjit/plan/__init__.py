"""What the compiler hands to the runtime: plain data.

A plan is a list of segments. Each has guards, tasks, at most one read or host task, which may
define symbols, and jumps to other segments. A task is a kernel, a repeat of kernels, a copy, or a
call of Python. It has a device, a queue, and the regions of memory that it reads and writes:

- Weights are constants. All runs and variants share them.
- The arena has the temporaries, for one device and one concurrent run. Which of them share a slot
  is decided when compiling, and the slots' sizes when binding. It grows and is reused.
- Externals are inputs, outputs, and what meets a host task. They are NumPy arrays, bound without a
  copy. Another device has a mirror, or the buffer that the caller bound.
- Cells are externals that no Python object holds, for what outlives a segment. They grow by half
  or more, so appending costs only the element.
- Faults are two words for each check. A failed check reports there, and carries on with index 0.
"""
