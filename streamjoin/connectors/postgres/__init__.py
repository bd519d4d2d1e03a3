"""PostgreSQL, and so TimescaleDB: tables as destinations and as inputs."""
