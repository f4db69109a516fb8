"""What runs in a case's own process. Only these modules may load torch-xla."""
