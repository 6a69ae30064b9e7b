"""The kernels as built, and the GPUs that they run on."""
