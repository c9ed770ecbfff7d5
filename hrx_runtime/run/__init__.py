"""`hrx run`: a Python program, and those that it starts, with `hrx.enable` on."""
