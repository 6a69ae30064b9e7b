"""Sends SDPA's calls to the kernels, in the whole process or in one model."""
