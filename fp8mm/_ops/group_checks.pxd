from fp8mm._ops.request cimport Request

# Checks the ranks of a and b, and what depends on the axis that the offsets cut.
cdef int check_groups(const Request* request) except -1
cdef int check_host_offsets(const Request* request) except -1
