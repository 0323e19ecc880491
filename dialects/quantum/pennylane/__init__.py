"""The PennyLane device `hlo.qubit`. Only PennyLane imports this, by its entry point."""
