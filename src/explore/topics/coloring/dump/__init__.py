"""Reading the buffer assignments in an `--xla_dump_to` folder."""
