"""Workload W: our server over HTTP, beside PEFT."""
