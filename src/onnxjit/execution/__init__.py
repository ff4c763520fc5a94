"""What a session does: it compiles, caches and picks plans, and runs their Python parts."""
