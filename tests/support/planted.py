"""Libraries with planted CUDA leaks. None needs a toolkit, and none is meant to be loaded."""

import struct

from support.compiler import compile_shared_library

CLEAN = "int answer(void) { return 42; }"


def calling(*names):
    """C source that leaves `names` undefined."""
    return "".join(f"int {name}(void); int call_{name}(void) {{ return {name}(); }}\n" for name in names)


def weakly_calling(name):
    return f"__attribute__((weak)) {calling(name)}"


def defining(*names):
    return "".join(f"int {name}(void) {{ return 0; }}\n" for name in names)


def plant(path, source=CLEAN, *flags, needs=()):
    """Compiles a library whose soname is its file name, with a DT_NEEDED entry for each library in `needs`."""
    return compile_shared_library(source, path, f"-Wl,-soname,{path.name}", "-Wl,--no-as-needed", *needs, *flags)


def remove_section_headers(path):
    """Does to a 64-bit library what sstrip does: keeps the segments, which are all that the loader reads."""
    image = bytearray(path.read_bytes())
    (table,) = struct.unpack_from("=Q", image, 0x20)
    entry_size, count = struct.unpack_from("=HH", image, 0x36)
    extents = (struct.unpack_from("=8xQ16xQ", image, table + index * entry_size) for index in range(count))
    end = max(offset + size for offset, size in extents)
    struct.pack_into("=Q", image, 0x28, 0)
    struct.pack_into("=HHH", image, 0x3A, 0, 0, 0)
    path.write_bytes(image[:end])
    return path
