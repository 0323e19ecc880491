"""Running a program while it is compiled, to list what reaches one register. Loops with a known count are unrolled."""
