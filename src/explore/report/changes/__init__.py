"""What changed between stored runs, and what of that needs attention."""
