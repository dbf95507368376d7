"""The Python API behind the commands. Its functions return typed results and print nothing."""
