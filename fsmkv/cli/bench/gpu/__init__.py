"""`fsmkv bench --device cuda`: each route that a device cache takes, against CUDA's own contiguous copy."""
