"""The kernels of a gated delta-net layer: the convolution, the delta rule and the norms."""
