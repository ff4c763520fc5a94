"""The hardware that plans run on."""
