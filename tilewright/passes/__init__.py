"""The graph passes, a file for each. `tilewright.pipeline` orders them."""
