"""`python -m onnxjit`."""

from onnxjit.cli.main import main

main()
