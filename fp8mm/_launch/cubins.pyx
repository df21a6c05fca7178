"""Loads the cubins onto a device."""

from libc.stdio cimport FILE, SEEK_END, fclose, fopen, fread, fseek, ftell, rewind, snprintf
from libc.stdlib cimport calloc, free, malloc

cimport fp8mm._cuda.abi as cu
from fp8mm._base.once cimport (
    is_published, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, publish
)
from fp8mm._base.params cimport ROW_KINDS
from fp8mm._cuda.devices cimport RelaxedScope, enter_relaxed, leave_relaxed
from fp8mm._cuda.loader cimport cuda, status_of, success
from fp8mm._planner.catalog cimport cubin_folder, variant_count, variants

cdef enum:
    UTILITY_MODULES = 11
    PATH_BYTES = 4096
    CUDA_ERROR_FILE_NOT_FOUND = 301


# After a failure, further steps do nothing, so that a series of them is checked once.
cdef struct Loader:
    Status status
    cu.CUmodule modules[MAX_VARIANTS + UTILITY_MODULES]
    int module_count


cdef pthread_mutex_t lock
pthread_mutex_init(&lock, NULL)


cdef char* read_cubin(const char* name) noexcept nogil:
    cdef char[PATH_BYTES] path
    snprintf(path, PATH_BYTES, "%s/%s.cubin", cubin_folder, name)
    cdef FILE* file = fopen(path, "rb")
    if file == NULL:
        return NULL
    fseek(file, 0, SEEK_END)
    cdef size_t size = ftell(file)
    rewind(file)
    cdef char* image = <char*>malloc(size)
    if image != NULL and fread(image, size, 1, file) != 1:
        free(image)
        image = NULL
    fclose(file)
    return image


cdef void load_module(Loader* loader, const char* name) noexcept nogil:
    if loader.status.code:
        return
    cdef char* image = read_cubin(name)
    if image == NULL:
        loader.status = status_of(CUDA_ERROR_FILE_NOT_FOUND, "reading fp8mm's kernels (reinstall the package)")
        return
    loader.status = status_of(cuda.cuModuleLoadData(&loader.modules[loader.module_count], image), "cuModuleLoadData")
    loader.module_count += not loader.status.code
    free(image)


cdef CUfunction find_function(Loader* loader, const char* name) noexcept nogil:
    """Looks in the module that was loaded last."""
    cdef CUfunction function = NULL
    if not loader.status.code:
        loader.status = status_of(
            cuda.cuModuleGetFunction(&function, loader.modules[loader.module_count - 1], name), "cuModuleGetFunction"
        )
    return function


cdef void set_attribute(Loader* loader, CUfunction function, int attribute, int value) noexcept nogil:
    if not loader.status.code:
        loader.status = status_of(cuda.cuFuncSetAttribute(function, attribute, value), "cuFuncSetAttribute")


cdef void find_quantizer(Loader* loader, Kernels* kernels, Quantizer quantizer, const char* prefix) noexcept nogil:
    cdef (const char*)[3] inputs = ["bfloat16", "float16", "float32"]
    cdef (const char*)[2] formats = ["e4m3", "e5m2"]
    cdef char[64] name
    cdef int source, target
    for source in range(3):
        for target in range(2):
            snprintf(name, sizeof(name), "%s_%s_%s", prefix, inputs[source], formats[target])
            kernels.quantizers[<int>quantizer][source][target] = find_function(loader, name)


cdef void find_row_quantizers(Loader* loader, Kernels* kernels, Quantizer thin, const char* prefix) noexcept nogil:
    cdef (const char*)[ROW_KINDS] kinds = ["thin", "kept", "any"]
    cdef char[32] name
    cdef int kind
    for kind in range(<int>ROW_KINDS):
        snprintf(name, sizeof(name), "%s_%s", prefix, kinds[kind])
        find_quantizer(loader, kernels, <Quantizer>(thin + kind * ROW_QUANTIZERS), name)


cdef void find_for_each_float(Loader* loader, CUfunction* functions, const char* prefix) noexcept nogil:
    cdef (const char*)[3] types = ["bfloat16", "float16", "float32"]
    cdef char[64] name
    cdef int index
    for index in range(3):
        snprintf(name, sizeof(name), "%s_%s", prefix, types[index])
        functions[index] = find_function(loader, name)


cdef void load_utilities(Loader* loader, Kernels* kernels) noexcept nogil:
    load_module(loader, "quantize")
    find_row_quantizers(loader, kernels, QUANTIZE_ROWS, "quantize_rows")
    find_row_quantizers(loader, kernels, QUANTIZE_BLOCKS, "quantize_blocks")
    find_row_quantizers(loader, kernels, NORMALIZE_ROWS, "normalize_rows")
    find_row_quantizers(loader, kernels, NORMALIZE_BLOCKS, "normalize_blocks")
    load_module(loader, "quantize_tiles")
    find_quantizer(loader, kernels, QUANTIZE_COLUMNS, "quantize_columns")
    find_quantizer(loader, kernels, QUANTIZE_BOTH_WAYS, "quantize_both_ways")
    find_quantizer(loader, kernels, QUANTIZE_SQUARES, "quantize_squares")
    load_module(loader, "sum_slices")
    kernels.sum_slices = find_function(loader, "sum_slices")
    load_module(loader, "select")
    kernels.select_best = find_function(loader, "select_best")
    kernels.select_single = find_function(loader, "select_single")
    load_module(loader, "dequantize")
    kernels.dequantize = find_function(loader, "dequantize")
    kernels.dequantize_runs = find_function(loader, "dequantize_runs")
    load_module(loader, "repack")
    kernels.repack_rows = find_function(loader, "repack_rows")
    kernels.repack_columns = find_function(loader, "repack_columns")
    kernels.repack_elements = find_function(loader, "repack_elements")
    load_module(loader, "groups")
    kernels.cut_groups = find_function(loader, "cut_groups")
    kernels.copy_groups = find_function(loader, "copy_groups")
    find_for_each_float(loader, kernels.find_group_maxima, "find_group_maxima")
    find_for_each_float(loader, kernels.quantize_groups, "quantize_groups")
    load_module(loader, "moe_scatter")
    kernels.moe_count = find_function(loader, "moe_count")
    find_for_each_float(loader, kernels.moe_scatter[0], "moe_scatter_rows")
    find_for_each_float(loader, kernels.moe_scatter[1], "moe_scatter_blocks")
    load_module(loader, "moe_combine")
    find_for_each_float(loader, kernels.moe_combine, "moe_combine")
    load_module(loader, "float64")
    kernels.mark_lost_rows = find_function(loader, "mark_lost_rows")
    load_module(loader, "idle")
    kernels.idle = find_function(loader, "idle")


cdef void load_variants(Loader* loader, const Device* device, Kernels* kernels) noexcept nogil:
    cdef CUfunction function
    cdef int index
    for index in range(variant_count):
        load_module(loader, variants[index].name)
        function = kernels.gemm[index] = find_function(loader, variants[index].name)
        set_attribute(
            loader, function, cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device.shared_bytes_per_block
        )
        # With all of the cache as shared memory, a block of the next kernel fits beside one of this kernel.
        set_attribute(loader, function, cu.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)


cdef Status load_all(Device* device, Kernels* kernels) noexcept nogil:
    cdef RelaxedScope scope
    cdef Loader loader
    cdef int index
    loader.module_count = 0
    loader.status = enter_relaxed(device, &scope)
    if loader.status.code:
        return loader.status
    load_utilities(&loader, kernels)
    load_variants(&loader, device, kernels)
    if loader.status.code:
        for index in range(loader.module_count):
            cuda.cuModuleUnload(loader.modules[index])
    leave_relaxed(&scope)
    return loader.status


cdef Status load_once(Device* device) noexcept nogil:
    cdef Status status = success()
    pthread_mutex_lock(&lock)
    if not device.has_kernels:
        if device.kernels == NULL:
            device.kernels = calloc(1, sizeof(Kernels))
        if device.kernels == NULL:
            status = status_of(cu.CUDA_ERROR_OUT_OF_MEMORY, "calloc")
        else:
            status = load_all(device, <Kernels*>device.kernels)
        if not status.code:
            publish(&device.has_kernels)
    pthread_mutex_unlock(&lock)
    return status


cdef Status load_kernels(Device* device, const Kernels** kernels) noexcept nogil:
    # A green context shares the primary context's modules. Any other context needs its own.
    cdef Device* owner = device if device.green_context == NULL else device.primary
    cdef Status status = success() if is_published(&owner.has_kernels) else load_once(owner)
    kernels[0] = <Kernels*>owner.kernels
    return status
