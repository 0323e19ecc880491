"""The dense state vector, which can simulate every circuit."""
