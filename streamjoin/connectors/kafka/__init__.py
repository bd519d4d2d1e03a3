"""Apache Kafka, read and written a record batch at a time."""
