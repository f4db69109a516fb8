"""From a wrong model to the op and the line that are at fault."""
