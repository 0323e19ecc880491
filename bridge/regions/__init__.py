"""The compiler's own region ops, one record a file. Importing this package puts them in the table."""

from bridge.regions import cond, declared, switch, while_loop
