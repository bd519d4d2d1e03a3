"""Where rows come from and go to: Kafka, topics in memory, and files."""
