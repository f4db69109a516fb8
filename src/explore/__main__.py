from explore.cli import main

main(prog_name="explore")
