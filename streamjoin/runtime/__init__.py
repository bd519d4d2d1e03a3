"""What drives a job: asyncio agents that read, compute and commit, and their workers."""
