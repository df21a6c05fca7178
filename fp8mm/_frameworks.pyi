# Everything in this module is for Cython alone: see _frameworks.pxd.
