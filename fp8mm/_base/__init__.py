"""What all the other layers share. The C structs are declared in .pxd files, and compiled inline."""
