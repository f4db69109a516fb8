"""A PTX simulator with one NumPy array lane for each thread.

ptx, program          read the text, and flatten one kernel and its callees into a list of steps
scheduler             runs those steps, a wave of blocks at a time: start here
decoder               turns each step into a function that acts on the running threads
instructions, floats  the table of arithmetic, and the rounding that it needs
registers, memory     hold values, and track which of them are undefined
accesses              loads, stores and atomics
warps, barriers       shuffles, votes and synchronization
races, ordering       who touched each address, and which accesses are ordered
hazards               words what goes wrong
dataflow              finds the inputs that an output was computed from
"""
