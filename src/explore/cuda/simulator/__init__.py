"""A PTX simulator with one NumPy array lane for each thread.

ptx, program          read the text, and flatten one kernel and its callees into a list of steps
scheduler             runs those steps, a wave of blocks at a time: start here
instructions/         what each instruction does; `decoder` turns a step into a function
registers, memory     hold values, and track which of them are undefined
races, ordering       who touched each address, and which accesses are ordered: the memory model
idioms                tells which reads are of flags, and which may be excused from a race
hazards               words what goes wrong
dataflow              finds the inputs that an output was computed from
"""
