"""The engines of chains, whose intermediate tensors stay in a thread's scratch memory."""
