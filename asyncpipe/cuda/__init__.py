"""Pinned buffers, the copy to the device, and image decoding there. CuPy loads on first use."""
