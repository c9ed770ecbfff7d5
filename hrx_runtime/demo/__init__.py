"""`hrx demo`: a pretrained model with every attention call on these kernels. Needs torch and transformers."""
