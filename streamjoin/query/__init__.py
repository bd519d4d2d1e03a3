"""SQL: sqlglot parses it, and these modules bind its names and lower it to the plan."""
