"""What is saved: one part for each kind of state, grouped by API stack."""
