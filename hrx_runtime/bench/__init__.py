"""`hrx bench`: the kernels beside their peers, in one run on one GPU. Needs torch."""
