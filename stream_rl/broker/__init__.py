"""The log itself, whatever it holds: Apache Kafka, a Kafka broker of our own, or lists in memory."""
