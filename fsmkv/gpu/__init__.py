"""Device memory, through CuPy. Importing this package loads nothing of CUDA."""
