# Everything in this module is for Cython alone: see _backends.pxd.
