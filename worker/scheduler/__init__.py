"""Decides what each step runs and which pages it uses. It holds no tensors and reads no clock."""
