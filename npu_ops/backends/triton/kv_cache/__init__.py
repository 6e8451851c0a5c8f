"""The kernels that find and write a cache's rows."""
