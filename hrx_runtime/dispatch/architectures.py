"""The AMD chips that the kernels run on. The build reads this file too, so it imports nothing."""

# What LLVM's generic targets cover.
GFX11 = ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153")
GFX12 = ("gfx1200", "gfx1201")
GENERIC_TARGETS = dict.fromkeys(GFX11, "gfx11-generic") | dict.fromkeys(GFX12, "gfx12-generic")
