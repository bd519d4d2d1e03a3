"""The store of a job without Kafka: topics with transactions, in an SQLite file."""
