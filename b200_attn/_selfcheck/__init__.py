"""The check that guards a kernel's first use."""
