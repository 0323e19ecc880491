"""The two ways to differentiate a compiled circuit: the adjoint method and the parameter-shift rule."""
