"""Monitoring a run: its status file, Prometheus, TensorBoard and Weights & Biases."""
