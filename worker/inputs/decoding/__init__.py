"""Decoding of Kafka messages to arrays. The entry point is `decoder.MessageDecoder`."""
