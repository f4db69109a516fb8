"""Writing a finding as a script that shows it again, with the source that it needs."""
