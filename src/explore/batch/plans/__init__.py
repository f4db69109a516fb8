"""What a run is to do, from the command line or a plan file, checked before anything starts."""
