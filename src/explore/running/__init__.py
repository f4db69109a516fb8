"""The one way to run many calls: here or in processes of their own, stopped by one interrupt.

calls       `run_calls`, which every checker goes through: start here
outcomes    how one call ends
interrupts  one interrupt stops every loop that is under way, and each keeps what it has
processes   the client of `fork_server`, from which isolated calls are forked
shipping    pickling a function for such a process
progress    the bar
"""
