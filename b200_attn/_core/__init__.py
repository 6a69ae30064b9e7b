"""The way of a call: from its arguments, past the rules and the gate, to a kernel or a fallback."""
