"""Conversion of Kafka messages and export files to readings."""
