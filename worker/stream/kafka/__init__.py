"""Kafka clients, topics, the group consumer and the topic reader."""
