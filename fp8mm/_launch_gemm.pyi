# This module has only a C interface.
