"""The dialect itself: gate records, ops, the register type and their verifiers."""
