"""Apache Kafka as a child process: one KRaft node on loopback."""
