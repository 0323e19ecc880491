"""Running all the shots of `qu.shots` together."""
