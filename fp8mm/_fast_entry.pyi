# Everything in this module is for Cython alone: see _fast_entry.pxd.
