"""The engines for Intel's matrix unit, AMX."""
