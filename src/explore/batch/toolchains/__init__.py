"""Other releases of a toolchain, each in a cached environment layered over this one."""
