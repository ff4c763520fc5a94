"""Files: a model's bytes, the archive format of plans, and the cache."""
